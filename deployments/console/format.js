// Numbers and times as text. A figure that is not known is null, and stays null.

const formatter = (options) => {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? null : format.format(value));
};

export const whole = formatter({ maximumFractionDigits: 0 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = formatter({ style: "percent" });

const cents = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const small = formatter({ maximumSignificantDigits: 2 });
export const money = (value) => (value && value < 0.1 ? small(value) : cents(value));

export function duration(seconds) {
  if (seconds == null) return null;
  return seconds < 1 ? `${whole(seconds * 1000)} ms` : `${compact(seconds)} s`;
}

export function ago(seconds) {
  if (seconds < 60) return "just now";
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min ago` : `${whole(seconds / 3600)} h ago`;
}

export const dayOf = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 10);

export const timeOf = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");

export const shortDay = (day) => new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
