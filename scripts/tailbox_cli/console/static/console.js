// Every page works without this script. It adds live updates, "select all" and the / shortcut.

function isInUse(region) {
  const selection = getSelection();
  return region.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(region, true));
}

async function updatePage() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = document.querySelector("main");
  const freshMain = fresh.querySelector("main");
  const hasSameRegions = main.querySelector("[data-live]") && freshMain.querySelector("[data-live]");
  if (!hasSameRegions && main.innerHTML !== freshMain.innerHTML) main.replaceWith(freshMain);
  main.dataset.refresh = freshMain.dataset.refresh;
  for (const region of document.querySelectorAll("[data-live]")) {
    const freshRegion = fresh.getElementById(region.id);
    if (freshRegion && freshRegion.innerHTML !== region.innerHTML && !isInUse(region)) region.replaceWith(freshRegion);
  }
}

async function refreshWhileRequested() {
  const offlineNotice = document.getElementById("offline");
  for (let delayMs; (delayMs = Number(document.querySelector("main").dataset.refresh)); ) {
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    if (document.hidden) continue;
    offlineNotice.hidden = await updatePage().then(() => true, () => false);
  }
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-select-all]")) return;
  for (const checkbox of target.form.querySelectorAll("input[name=id]")) checkbox.checked = target.checked;
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input:not([type=checkbox]), select")) return;
  event.preventDefault();
  document.getElementById("search")?.select();
});

refreshWhileRequested();
