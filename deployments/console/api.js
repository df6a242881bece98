// Calls to the gateway that served this page.

const STORED_KEY = "raygate-key";
const TIMEOUT_MS = 15000;

export const session = {
  isAdmin: false,
  get key() {
    return sessionStorage.getItem(STORED_KEY);
  },
  set key(key) {
    if (key) sessionStorage.setItem(STORED_KEY, key);
    else sessionStorage.removeItem(STORED_KEY);
  },
};

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const urlOf = (path) => new URL(path, document.baseURI).href;

export async function call(path, { body, method = body ? "POST" : "GET", signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const headers = session.key ? { authorization: `Bearer ${session.key}` } : {};
  if (body) headers["content-type"] = "application/json";
  let response;
  try {
    const request = { method, headers, body: body && JSON.stringify(body), signal };
    response = await fetch(urlOf(path), { ...request, cache: "no-store" });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Refusal("The gateway does not answer.", 0);
  }
  if (response.ok) return response;
  const said = await response.json().catch(() => null);
  throw new Refusal(said?.error?.message ?? `The gateway answered with status ${response.status}.`, response.status);
}

export const read = async (path) => (await call(path)).json();

// The chunks of a Chat stream. It throws unless the stream ends as it should.
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The reply was cut off.");
}
