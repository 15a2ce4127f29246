// Conveniences only: the page is complete without them.

function reveal(id) {
  const target = document.getElementById(id);
  for (let element = target; element; element = element.parentElement) {
    if (element instanceof HTMLDetailsElement) element.open = true;
  }
  target?.scrollIntoView();
}

addEventListener("hashchange", () => reveal(location.hash.slice(1)));
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) reveal(link.hash.slice(1));
});
reveal(location.hash.slice(1));

const filters = document.querySelector(".filters");
if (filters) {
  const cases = [...document.querySelectorAll(".case")].map((element) => ({
    element,
    ok: element.dataset.outcome === "ok",
    text: `${element.firstElementChild.textContent} ${element.dataset.steps}`.toLowerCase(),
  }));
  filters.hidden = cases.length < 2;
  filters.addEventListener("input", () => {
    const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
    const hideOk = document.getElementById("problems").checked;
    for (const { element, ok, text } of cases) {
      element.hidden = (hideOk && ok) || !words.every((word) => text.includes(word));
    }
    const shown = cases.filter(({ element }) => !element.hidden).length;
    document.getElementById("matches").value = `${shown} of ${cases.length} shown`;
  });
}
