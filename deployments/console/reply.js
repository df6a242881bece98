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
    for (const piece of delta.tool_calls ?? []) this.#takeCall(piece);
  }

  #takeCall({ index, id, function: piece = {} }) {
    if (!this.#calls.has(index)) {
      const call = { id, name: html("b"), arguments: html("pre") };
      this.#calls.set(index, call);
      this.#footer.before(html("div", { class: "call" }, "Tool call ", call.name, call.arguments));
    }
    for (const part of ["name", "arguments"]) this.#calls.get(index)[part].append(piece[part] ?? "");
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
      id: call.id,
      type: "function",
      function: { name: call.name.textContent, arguments: call.arguments.textContent },
    }));
    const message = { role: "assistant", content: this.#content.textContent };
    if (this.#reasoning.textContent) message.reasoning_content = this.#reasoning.textContent;
    return calls.length ? { ...message, tool_calls: calls } : message;
  }

  fail(text) {
    this.#footer.replaceWith(html("p", { class: "bad-text" }, text));
  }
}
