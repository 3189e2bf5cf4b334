"""Tables that can be pasted into the docs."""


def format_table(header: list[str], rows: list[list[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])
