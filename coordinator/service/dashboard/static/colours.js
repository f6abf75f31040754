// Gives each tenant, task and model a colour, and remembers it. A hash alone would give two of
// four tenants the same one about as often as not.

const KEY = "coordinator-colours";
const COLOURS = [...Array(12).keys()]; // style.css has them
const REMEMBERED = 2000;

export function paint(page) {
  const elements = [...page.querySelectorAll("[data-who]")];
  const here = new Set(elements.map((element) => element.dataset.who));
  const colours = new Map(JSON.parse(localStorage.getItem(KEY)));
  const newcomers = [...here].filter((who) => !colours.has(who));
  for (const who of newcomers) {
    // The least used: on this page, then among its own kind, which is the key's first letter.
    const uses = COLOURS.map(() => 0);
    for (const [other, colour] of colours) uses[colour] += here.has(other) ? 1e8 : other[0] === who[0] ? 1e4 : 1;
    colours.set(who, uses.indexOf(Math.min(...uses)));
  }
  if (newcomers.length) {
    const hereLast = [...colours].sort(([a], [b]) => here.has(a) - here.has(b));
    localStorage.setItem(KEY, JSON.stringify(hereLast.slice(-REMEMBERED)));
  }
  for (const element of elements) element.classList.add(`c${colours.get(element.dataset.who)}`);
}
