"""Answer from documents, with the three models of one router: python retrieval.py [ADDRESS]"""

import sys

from shardmesh import Client

QUESTION = "Why does the sea rise and fall?"
DOCUMENTS = [
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "The sea is salty because rivers wash minerals into it.",
    "The Moon's gravity pulls on the oceans, which makes the water rise and fall twice a day.",
    "Leaves fall in autumn, when the days grow shorter.",
    "Waves grow where the wind blows over open water.",
]

with Client(sys.argv[1] if sys.argv[1:] else "127.0.0.1:50051") as client:
    # The embedder finds candidates. Its vectors have the length 1, so a product is a cosine.
    query, *vectors = client.embed([QUESTION, *DOCUMENTS], model="embedder").embeddings
    cosines = [sum(a * b for a, b in zip(query, one, strict=True)) for one in vectors]
    candidates = [text for _, text in sorted(zip(cosines, DOCUMENTS, strict=True))[-3:]]

    # The reranker reads each of them together with the question.
    best = candidates[client.score(QUESTION, candidates, model="reranker").ranking[0]]
    print(f"Source: {best}")

    messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
    for name in ("chat", *client.model_info(model="chat").adapters):
        print(f"{name}: {client.chat(messages, model=name, temperature=0, max_tokens=48).text}")
