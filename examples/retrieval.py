"""Embeds, reranks and answers.

With `raygate serve examples/retrieval.yaml` running: .venv/bin/python examples/retrieval.py
"""

import numpy

from deployments.client import Client

QUESTION = "When does the ferry leave?"
NOTES = [
    "The bakery closes at noon on Sundays.",
    "The ferry takes cars and bicycles.",
    "The ferry leaves at 7:15 every morning.",
    "Green tea is brewed at 80 degrees.",
    "The last bus leaves the harbour at midnight.",
]

client = Client()

question, *notes = (each["embedding"] for each in client.embeddings(model="embed", input=[QUESTION, *NOTES])["data"])
nearest = [NOTES[index] for index in numpy.argsort(-numpy.dot(notes, question))[:3]]

(best,) = client.rerank(model="rerank", query=QUESTION, documents=nearest, top_n=1)["results"]
print("Source:", source := nearest[best["index"]])

messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
reply = client.chat(model="chat", messages=messages, temperature=0, max_tokens=24)
print("Answer:", reply["choices"][0]["message"]["content"])
