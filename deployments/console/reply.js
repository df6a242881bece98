// One reply of a model, shown as its chunks arrive.

import { html } from "./dom.js";
import { duration, whole } from "./format.js";

const ENDINGS = { length: "It reached the token limit.", content_filter: "It was stopped by a content filter." };

export class Reply {
  #began = performance.now();
  #firstTokenS = null;
  #reasoning = html("div", { class: "reasoning" });
  #thought = html("details", { open: "", hidden: "" }, html("summary", {}, "Reasoning"), this.#reasoning);
  #content = html("div", { class: "content" });
  #footer = html("small", {}, "Waiting for the first token…");
  #calls = new Map();
  #signature = "";
  #details = [];
  #usage = null;
  #reason = null;

  constructor(model) {
    this.element = html("div", { class: "turn assistant" }, html("b", {}, model), this.#thought, this.#content, this.#footer);
  }

  take(chunk) {
    const { delta = {}, finish_reason: reason } = chunk.choices?.[0] ?? {};
    const reasoning = delta.reasoning || delta.reasoning_content;
    const content = delta.content || delta.refusal;
    this.#usage = chunk.usage ?? this.#usage;
    this.#reason = reason ?? this.#reason;
    if (reasoning || content || delta.tool_calls) {
      this.#firstTokenS ??= (performance.now() - this.#began) / 1000;
      this.#footer.textContent = "";
    }
    if (reasoning) {
      this.#thought.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.#content.append(content);
    this.#signature += delta.reasoning_signature ?? "";
    for (const piece of delta.reasoning_details ?? []) this.#takeDetail(piece);
    for (const piece of delta.tool_calls ?? []) this.#takeCall(piece);
  }

  // OpenRouter streams each block of signed reasoning in pieces, and wants it back whole.
  #takeDetail(piece) {
    const last = this.#details.at(-1);
    if (last?.type !== piece.type || last.index !== piece.index || piece.data) return this.#details.push({ ...piece });
    for (const [name, value] of Object.entries(piece)) {
      if (value) last[name] = name === "text" || name === "summary" ? (last[name] ?? "") + value : value;
    }
  }

  #takeCall({ index, id, type, function: piece = {}, ...others }) {
    if (!this.#calls.has(index)) {
      const call = { id, name: html("b"), arguments: html("pre"), others: {} };
      call.element = html("div", { class: "call" }, "Tool call ", call.name, call.arguments);
      this.#calls.set(index, call);
      this.#footer.before(call.element);
    }
    const call = this.#calls.get(index);
    for (const part of ["name", "arguments"]) call[part].append(piece[part] ?? "");
    Object.assign(call.others, others); // such as Gemini's signature
  }

  // Returns it as a message for the next request.
  finish() {
    const { prompt_tokens: input, completion_tokens: output } = this.#usage ?? {};
    const figures = [
      this.#usage && `${whole(input)} input and ${whole(output)} output tokens`,
      this.#firstTokenS && `first token in ${duration(this.#firstTokenS)}`,
      ENDINGS[this.#reason],
    ];
    this.#footer.textContent = figures.filter(Boolean).join(" · ");
    const calls = [...this.#calls.values()].map((call) => ({
      ...call.others,
      id: call.id,
      type: "function",
      function: { name: call.name.textContent, arguments: call.arguments.textContent },
    }));
    return calls.length ? { ...this.#message(), tool_calls: calls } : this.#message();
  }

  // Returns the text so far as a message, or null if there is none. An unfinished call cannot go back to a model.
  breakOff(cause) {
    for (const call of this.#calls.values()) call.element.remove();
    this.#footer.replaceWith(html("p", { class: "bad-text" }, cause));
    return this.#content.textContent.trim() ? this.#message() : null;
  }

  #message() {
    const message = { role: "assistant", content: this.#content.textContent };
    if (this.#reasoning.textContent) message.reasoning_content = this.#reasoning.textContent;
    if (this.#signature) message.reasoning_signature = this.#signature;
    if (this.#details.length) message.reasoning_details = this.#details;
    return message;
  }
}
