// Prints the schemas that Zod 4 generates for everyday types, in the format that benchmarks/schemas.py reads.
import { z } from "zod";

const tree = z.object({ name: z.string(), get kids() { return z.array(tree); } });
const cat = z.object({ kind: z.literal("cat") }), dog = z.object({ kind: z.literal("dog"), age: z.int() });
const types = {
  string: [z.string(), 'a "b"\n'],
  number: [z.number(), -0.5],
  int: [z.int(), -12],
  range: [z.number().gt(0).max(1), 0.25],
  multiple: [z.int().min(0).multipleOf(5), 15],
  length: [z.string().min(1).max(3), "a\nb"],
  regex: [z.string().regex(/^\d{3}-[A-Z]+$/), "123-AB"],
  startsWith: [z.string().startsWith("a.").endsWith("z"), "a. z"],
  includes: [z.string().includes("b"), "a b c"],
  email: [z.email(), "a.b@c.example"],
  url: [z.url(), "https://a.example/b"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  datetime: [z.iso.datetime(), "2026-01-31T23:59:00Z"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "08:30:00"],
  duration: [z.iso.duration(), "P1D"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  base64: [z.base64(), "YWI="],
  enum: [z.enum(["a", "b"]), "b"],
  nullable: [z.string().nullable(), null],
  optional: [z.string().optional(), undefined],
  union: [z.union([z.string(), z.array(z.number())]), [1, 2]],
  discriminated: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", age: 3 }],
  intersection: [z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.string() })), { a: 1, b: "c" }],
  array: [z.array(z.boolean()).min(1).max(2), [true]],
  tuple: [z.tuple([z.string(), z.int()]), ["a", 1]],
  record: [z.record(z.string(), z.number()), { a: 1 }],
  enumRecord: [z.record(z.enum(["a", "b"]), z.int()), { a: 1, b: 2 }],
  recursive: [tree, { name: "a", kids: [{ name: "b", kids: [] }] }],
  unknown: [z.unknown(), { a: [1] }],
};
const groups = Object.entries(types).flatMap(([description, [type, value]]) =>
  ["draft-2020-12", "draft-7"].map((target) => ({
    description: `${description}, ${target}`,
    schema: z.toJSONSchema(z.object({ value: type }), { target }),
    tests: [{ data: { value }, valid: true }],
  })),
);
console.log(JSON.stringify(groups));
