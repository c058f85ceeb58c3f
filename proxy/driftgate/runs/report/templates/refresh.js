"use strict";
// Fetches the page again and swaps in what changed. An audit that is being read is left untouched,
// unless the run has changed.
const PERIOD_MS = 3000;
const PATIENCE_MS = 10000;

function swapAudits(list, fresh) {
  for (const audit of [...list.children]) {
    const twin = fresh.querySelector(`[id="${CSS.escape(audit.id)}"]`);
    const completed = twin && "incomplete" in audit.dataset && !("incomplete" in twin.dataset);
    if (completed) twin.open = audit.open;
    if (completed || !(audit.open || audit.contains(document.activeElement))) audit.remove();
  }
  let next = list.firstElementChild;
  for (const audit of [...fresh.children]) {
    const kept = audit.id && document.getElementById(audit.id);
    if (kept) next = kept.nextElementSibling;
    else list.insertBefore(audit, next);
  }
}

function swap(page) {
  const inView = (element) => {
    const box = element.getBoundingClientRect();
    return box.bottom > 0 && box.top < innerHeight;
  };
  const first = (selector) => [...document.querySelectorAll(selector)].find(inView);
  const anchor = scrollY > 0 && (first("details[open]") || first("section"));
  const before = anchor && anchor.getBoundingClientRect().top;
  document.title = page.title;
  const runOf = (shown) => shown.getElementById("top").dataset.run;
  if (runOf(page) !== runOf(document)) document.getElementById("audits").replaceChildren();
  for (const part of document.querySelectorAll("[data-part]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !fresh.isEqualNode(part)) part.replaceWith(fresh);
  }
  swapAudits(document.getElementById("audits"), page.getElementById("audits"));
  const moved = anchor && document.getElementById(anchor.id);
  if (moved) scrollBy(0, moved.getBoundingClientRect().top - before);
}

async function refresh() {
  const lost = document.getElementById("lost");
  try {
    if (document.hidden) return;
    const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!reply.ok) throw new Error(reply.statusText);
    swap(new DOMParser().parseFromString(await reply.text(), "text/html"));
    lost.hidden = true;
  } catch {
    lost.firstElementChild.textContent = document.querySelector("#top time").textContent;
    lost.hidden = false;
    document.title = "No contact · driftgate";
    document.querySelector("#top .now").textContent = "As";
  } finally {
    setTimeout(refresh, PERIOD_MS);
  }
}

setTimeout(refresh, PERIOD_MS);
