"""Search a million packed embeddings on the CPU, beside dense ones and faiss, if it is installed.

python examples/search.py [--count 1000000]
"""

import argparse
import importlib.util
import statistics
import time

import numpy as np

import lowprec as lp

WIDTH, NEAREST, QUERIES = 384, 10, 30
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=1_000_000)
count = parser.parse_args().count

rng = np.random.default_rng(0)
topics = rng.standard_normal((1000, WIDTH), np.float32)


def embed(count):
    """Stands for a model: unit vectors that lie around some topics."""
    vectors = topics[rng.integers(len(topics), size=count)]
    vectors += rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


dense, queries = np.empty((count, WIDTH), np.float32), embed(QUERIES)
tables = {name: lp.empty(dense.shape, name, like=dense) for name in ("int8-row", "int4-g32-fp16")}
for start in range(0, count, 50_000):  # A table is filled as its vectors arrive.
    batch = embed(min(50_000, count - start))
    for table in (dense, *tables.values()):
        table[start : start + len(batch)] = batch


def nearest(table, query):
    """The same for a dense table and a packed one."""
    return np.argpartition(query @ table.T, -NEAREST)[-NEAREST:]


def report(name, nbytes, search):
    search(queries[0])
    seconds, hits = [], 0
    for query, wanted in zip(queries, exact, strict=True):
        start = time.perf_counter()
        found = search(query)
        seconds.append(time.perf_counter() - start)
        hits += len(np.intersect1d(found, wanted))
    milliseconds, recall = statistics.median(seconds) * 1e3, hits / (QUERIES * NEAREST)
    print(f"{name:14} {milliseconds:7.1f} ms {nbytes / 1e6:7.1f} MB  recall {recall:.3f}")


exact = [nearest(dense, query) for query in queries]
for name, table in {"float32": dense, **tables}.items():
    report(name, table.nbytes, lambda query, table=table: nearest(table, query))

if importlib.util.find_spec("faiss"):
    import faiss

    for bits in (8, 4):
        kind = getattr(faiss.ScalarQuantizer, f"QT_{bits}bit")
        index = faiss.IndexScalarQuantizer(WIDTH, kind, faiss.METRIC_INNER_PRODUCT)
        index.train(dense[:100_000])
        index.add(dense)
        report(
            f"faiss-{bits}bit",
            index.code_size * count,
            lambda query, index=index: index.search(query[None], NEAREST)[1][0],
        )
