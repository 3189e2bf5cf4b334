"""The views of parked events and effects, and their actions."""

from typing import Any, get_args
from uuid import UUID

import msgspec
from starlette.datastructures import FormData, ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tailbox.storage.parked_selection import ParkedSelection, ParkedState
from tailbox_cli.console.rendering import Page
from tailbox_cli.consumer_databases import open_consumer_databases
from tailbox_cli.maintenance import effects, parked

_PAGE_ROWS = 100
_STATES = get_args(ParkedState.__value__)
# URL parameter, and field of ParkedSelection.
_FILTERS = frozendict(consumer="consumer", aggregate="aggregate", error="error", state="state")
_GROUP_KEYS = frozendict(type="event_type", error_class="error_class", location="error_location")


def _parse_selection(parameters: ImmutableMultiDict[str, Any]) -> ParkedSelection:
    """With `group`, an absent key of the group selects the events that lack it, instead of all."""
    group = parameters.get("group")
    fields: dict[str, Any] = {field: parameters.get(name) or None for name, field in _FILTERS.items()}
    fields |= {field: parameters.get(name) or ("" if group else None) for name, field in _GROUP_KEYS.items()}
    if fields["state"] not in (None, *_STATES):
        raise HTTPException(400, f"state must be one of {', '.join(_STATES)}, got {fields['state']!r}.")
    event_ids, seqs = parked.parse_event_names(parameters.getlist("id"))
    return ParkedSelection(event_ids=event_ids, seqs=seqs, has_error=group == "failed" if group else None, **fields)


def _format_selection(selection: ParkedSelection) -> dict[str, Any]:
    parameters = {name: getattr(selection, field) for name, field in (_FILTERS | _GROUP_KEYS).items()}
    parameters["group"] = {True: "failed", False: "waiting", None: None}[selection.has_error]
    parameters["id"] = [*map(str, selection.event_ids), *(f"#{seq}" for seq in selection.seqs)]
    return {name: value for name, value in parameters.items() if value}


def show_groups(page: Page) -> Response:
    selection = _parse_selection(page.request.query_params)
    groups = page.load_from_consumers("groups", lambda dbs: parked.summarize_parked_events(dbs, selection, _PAGE_ROWS))
    filters = _format_selection(selection)
    return page.render(
        "failures.html",
        groups=groups,
        filters=filters,
        states=_STATES,
        limit=_PAGE_ROWS,
        select_group=lambda group: filters | _format_selection(group.selection),
    )


def list_events(page: Page) -> Response:
    selection = _parse_selection(page.request.query_params)
    events = page.load_from_consumers("events", lambda dbs: parked.list_parked_events(dbs, selection, _PAGE_ROWS))
    description = parked.describe_selection(selection)
    filters = _format_selection(selection)
    return page.render("parked_list.html", events=events, filters=filters, description=description, limit=_PAGE_ROWS)


def show_event(page: Page) -> Response:
    selection, with_payload = _parse_selection(page.request.query_params), not page.console.hide_payloads
    events = page.load_from_consumers(
        "event", lambda dbs: parked.list_parked_events(dbs, selection, 1, with_payload=with_payload)
    )
    return page.render("parked_event.html", events=events, filters=_format_selection(selection))


def _parse_action_selection(form: FormData) -> ParkedSelection:
    if "needs_ids" in form and "id" not in form:  # no ticked box must not mean every event
        raise HTTPException(400, "No event was selected. Go back, and tick at least one.")
    return _parse_selection(form)


def retry_events(page: Page, form: FormData) -> Response:
    """Asks first if that would apply late events, which breaks their aggregates' order."""
    selection = _parse_action_selection(form)
    with open_consumer_databases(page.console.settings) as databases:
        if "is_confirmed" not in form and (late_count := parked.count_late_events_to_retry(databases, selection)):
            fields = _format_selection(selection) | {"is_confirmed": "true"}
            return page.render("confirm_retry.html", count=late_count, fields=fields)
        count = parked.SelectedEvents(databases, selection).retry(page.request.state.user)
    return page.redirect_after_change("/failures", "retried", count)


def discard_events(page: Page, form: FormData) -> Response:
    """Discards only if the form confirms exactly the events that match now. Otherwise it asks."""
    selection, confirmation = _parse_action_selection(form), None
    if text := form.get("confirmation"):
        confirmation = msgspec.json.decode(str(text), type=parked.Confirmation)
    with open_consumer_databases(page.console.settings) as databases:
        events = parked.SelectedEvents(databases, selection, up_to=confirmation)
        if not events.count or events.confirmation == confirmation:
            return page.redirect_after_change("/failures", "discarded", events.discard(page.request.state.user))
    return page.render(
        "confirm_discard.html",
        count=events.count,
        consumer=selection.consumer,
        description=parked.describe_selection(selection),
        has_changed=confirmation is not None,
        fields=_format_selection(selection) | {"confirmation": msgspec.json.encode(events.confirmation).decode()},
    )


def list_effects(page: Page) -> Response:
    consumer = page.request.query_params.get("consumer") or None
    calls = page.load_from_consumers("effects", lambda dbs: effects.list_effects(dbs, consumer, _PAGE_ROWS))
    return page.render("effects.html", calls=calls, limit=_PAGE_ROWS)


class _EffectForm(msgspec.Struct):
    key: UUID
    decision: effects.Decision
    is_confirmed: bool = False


def resolve_effect(page: Page, form: FormData) -> Response:
    """Both decisions are confirmed first: one can repeat a call, and the other can drop it."""
    fields = msgspec.convert(dict(form), _EffectForm, strict=False)
    if not fields.is_confirmed:
        return page.render("confirm_effect.html", key=str(fields.key), decision=fields.decision)
    with open_consumer_databases(page.console.settings) as databases:
        count = effects.resolve_effects(databases, [fields.key], fields.decision, page.request.state.user)
    return page.redirect_after_change("/effects", fields.decision, count)
