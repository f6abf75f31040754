// What only the browser knows about a page: the reader's time zone, colours and screen.

import { paint } from "./colours.js";

// A name in quotes, which stays as it is, or a time as PostgreSQL writes it.
const NAME_OR_TIME = /"(?:[^"\\]|\\.)*"|\b(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)(?:\.\d+)?([-+]\d\d)(:\d\d)?/g;

export function dress(html) {
  const page = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  for (const time of page.querySelectorAll("time")) {
    time.textContent = localTime(time.dateTime).replace("T", " ") || time.textContent;
  }
  for (const input of page.querySelectorAll("[data-moment]")) {
    input.setAttribute("value", localTime(input.dataset.moment));
  }
  for (const text of page.querySelectorAll("[data-times]")) text.textContent = withLocalTimes(text.textContent);
  page.querySelectorAll("table").forEach(labelCells);
  paint(page);
  return page;
}

export function withLocalTimes(text) {
  return text.replace(NAME_OR_TIME, (found, day, time, hours, minutes = ":00") =>
    day ? localTime(`${day}T${time}${hours}${minutes}`).replace("T", " ") : found,
  );
}

// Empty if it is no time.
function localTime(iso) {
  const moment = new Date(iso);
  return new Date(moment - moment.getTimezoneOffset() * 60000).toJSON()?.slice(0, -5) ?? "";
}

// For when the table is stacked, and has no headings.
function labelCells(table) {
  const labels = [...table.rows[0].cells].map((heading) => (heading.firstElementChild ? "" : heading.textContent));
  for (const cell of table.querySelectorAll("td:not([colspan])")) {
    if (cell.textContent.trim()) cell.dataset.label = labels[cell.cellIndex];
    else cell.replaceChildren();
  }
}

// A table that is too wide becomes a list. It stays one through refreshes, so that it does not jump.
export function stackWideTables(page) {
  const wide = [...page.querySelectorAll(".scroll")].filter((box) => box.scrollWidth > box.clientWidth + 1);
  for (const box of wide) box.dataset.stacked = "";
}

export function restackTables(page) {
  for (const box of page.querySelectorAll("[data-stacked]")) delete box.dataset.stacked;
  stackWideTables(page);
}
