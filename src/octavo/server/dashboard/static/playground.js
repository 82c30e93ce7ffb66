// A chat that streams through the server's ordinary route.

import { call, events, pageKey } from "./api.js";
import { byId, html } from "./dom.js";
import { count, duration } from "./units.js";

const OPTIONS = { stream: true, stream_options: { include_usage: true } };
const [chat, message, send, models, ownKey] = ["chat", "message", "send", "model", "chat-key"].map(byId);
const [attach, attached, imageFiles] = ["attach", "attached", "image-files"].map(byId);
const SETTINGS = ["temperature", "top_p", "max_tokens", "seed"].map(byId);
const CONTEXT_FULL = "the model's context is full: press Clear to begin a new chat";
const embedders = new Set(); // listed last, since they cannot chat
const contexts = new Map(); // each model's length
const takesImages = new Set();
let messages = [], abortController = null, listedFor;

const key = () => ownKey.value.trim() || pageKey();

export function updatePlayground({ engines, may_chat }) {
  for (const { name, only_embeds } of engines) if (only_embeds) embedders.add(name);
  if (!may_chat) ownKey.hidden = false; // a key for metrics cannot generate
  const state = JSON.stringify([pageKey(), engines.map(({ name, detail }) => [name, detail])]);
  if (state === listedFor || !(may_chat || ownKey.value)) return;
  listedFor = state;
  listModels().catch((error) => error.needsKey || (listedFor = null));
}

async function listModels(signal) {
  const { data } = await (await call("v1/models", key(), { signal })).json(), chosen = models.value;
  for (const { id, max_model_len, max_images } of data) {
    contexts.set(id, max_model_len);
    if (max_images) takesImages.add(id);
    else takesImages.delete(id);
  }
  const ids = data.map(({ id }) => id).toSorted((a, b) => embedders.has(a) - embedders.has(b));
  models.replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
  models.hidden = ids.length < 2;
  models.onchange();
}

const picture = (src) => Object.assign(html("img"), { src, alt: "An attached image" });

// A click on its thumbnail removes the image again.
function addImage(url) {
  const button = Object.assign(html("button", "", picture(url)), { type: "button", title: "Remove this image" });
  button.onclick = () => button.remove();
  attached.append(button);
}

async function addFiles(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.result) addImage(reader.result);
  }
}

function userContent(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return images.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
}

function requestBody() {
  const given = SETTINGS.filter(({ value }) => value).map(({ id, valueAsNumber }) => [id, valueAsNumber]);
  const content = byId("system").value.trim(), system = content ? [{ role: "system", content }] : [];
  const body = { model: models.value, messages: [...system, ...messages], ...Object.fromEntries(given), ...OPTIONS };
  if (body.max_tokens > (contexts.get(body.model) ?? Infinity)) delete body.max_tokens; // it would be refused
  return body;
}

// Keeps the end of the chat in view through a change, unless the reader has scrolled up.
function following(change) {
  const atBottom = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (atBottom) chat.scrollTop = chat.scrollHeight;
}

function whyCut(tokens, maxTokens, response) {
  if (tokens === maxTokens) return "cut at Max tokens: raise it under Settings";
  if (tokens === Number(response.headers.get("x-octavo-max-tokens"))) return "cut at the server's length limit";
  return "cut because the context is full or the key is out of tokens: press Clear to begin a new chat";
}

async function answer(bubble, note, signal) {
  await listModels(signal); // the server may have restarted with other models
  const request = requestBody(), body = JSON.stringify(request), began = performance.now();
  const reasoningText = bubble.appendChild(html("span", "muted")), reply = bubble.appendChild(html("span"));
  const response = await call("v1/chat/completions", key(), { method: "POST", body, signal });
  let first, finish;
  for await (const { error, choices, usage } of events(response)) {
    if (error) throw new Error(error.message);
    const { content, reasoning } = choices?.[0]?.delta ?? {};
    if (content || reasoning) first ??= performance.now();
    finish = choices?.[0]?.finish_reason ?? finish;
    following(() => {
      reasoningText.append(reasoning ?? "");
      reply.append(content ?? "");
    });
    if (usage && first) {
      const tokens = usage.completion_tokens;
      const rate = tokens > 1 ? ((tokens - 1) * 1000) / (performance.now() - first) : null;
      const parts = [`first token in ${duration((first - began) / 1000)}`, `${tokens} tokens at ${count(rate)}/s`];
      if (finish === "length") parts.push(whyCut(tokens, request.max_tokens, response));
      following(() => (note.textContent = parts.join(" · ")));
    }
  }
}

async function ask() {
  const content = message.value.trim(), conversation = messages;
  const images = [...attached.querySelectorAll("img")].map(({ src }) => src);
  if (!(content || images.length) || abortController) return;
  if (!SETTINGS.every((input) => input.checkValidity())) {
    byId("settings").open = true;
    return byId("ask").reportValidity();
  }
  const bubble = html("p", "assistant"), note = html("small");
  conversation.push({ role: "user", content: userContent(content, images) });
  chat.append(html("p", "user", ...images.map(picture), content), bubble, note);
  attached.replaceChildren();
  chat.scrollTop = chat.scrollHeight;
  [message.value, send.textContent, abortController] = ["", "Stop", new AbortController()];
  try {
    await answer(bubble, note, abortController.signal);
  } catch (error) {
    const stopped = error.name === "AbortError";
    const isFull = error.code === "context_length_exceeded" && conversation.length > 1;
    if (error.needsKey) ownKey.hidden = false;
    if (!stopped) message.value ||= content;
    if (!stopped && !attached.firstChild) images.forEach(addImage);
    const text = stopped ? "stopped" : isFull ? CONTEXT_FULL : error.message;
    note.replaceChildren(html("span", stopped ? "" : "error", text));
    chat.scrollTop = chat.scrollHeight;
  }
  const reply = bubble.lastChild?.textContent;
  if (reply) conversation.push({ role: "assistant", content: reply });
  else conversation.pop();
  if (!bubble.textContent) bubble.remove();
  [send.textContent, abortController] = ["Send", null];
}

// The second click of a double click would press Stop.
send.onclick = (event) => void (event.detail > 1 && event.preventDefault());
models.onchange = () => (attach.hidden = !takesImages.has(models.value));
attach.onclick = () => imageFiles.click();
imageFiles.onchange = () => addFiles(imageFiles.files).then(() => (imageFiles.value = ""));
message.onpaste = ({ clipboardData }) => {
  if (!attach.hidden) addFiles([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
};
ownKey.onchange = () => (listedFor = null);
byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (abortController) abortController.abort();
  else ask();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
};
byId("clear").onclick = () => {
  abortController?.abort();
  messages = [];
  chat.replaceChildren();
  attached.replaceChildren();
};
