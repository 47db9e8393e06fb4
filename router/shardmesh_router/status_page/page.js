// Asks the router for its state every second, and hands that to the parts of the page.

import { call, hasKey, useKey } from "./api.js";
import { showCells, showDiagnoses } from "./cells.js";
import { offerModels } from "./chat.js";
import { byId, update } from "./dom.js";
import { showEvents } from "./events.js";
import { plot } from "./plots.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
let heardAt = null;

function showState(text, kind) {
  byId("state").className = `badge ${kind}`;
  if (byId("state").textContent !== text) byId("state").textContent = text;
}

function askForKey() {
  showState("locked", "");
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = hasKey() ? "The router refuses that key." : "";
  byId("key").focus();
}

async function poll() {
  let data;
  try {
    data = await (await call("data", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showState("the router does not answer", "bad");
  }
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !data);
  if (data) heardAt = new Date();
  const age = data || !heardAt ? "" : `Shown as of ${heardAt.toLocaleString()}`;
  update(byId("as-of"), [new Text(age)]);
  if (!data) return;
  document.querySelector("main").hidden = false;
  showState(data.ready ? "ready" : "not ready", data.ready ? "good" : "bad");
  update(byId("models"), [new Text(data.models.map((model) => model.name).join(", "))]);
  update(byId("version"), [new Text(`version ${data.version}`)]);
  showDiagnoses(data);
  showCells(data.cells);
  showEvents(data);
  offerModels(data.models.filter(({ task }) => task === "generate"));
  plot(data);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  byId("key").value = "";
  byId("login").hidden = true;
  poll();
});

poll();
