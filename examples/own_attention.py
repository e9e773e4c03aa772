"""Tune attention with a soft cap, ALiBi and a sliding window. With no GPU, its times are estimates."""

from tvm import te, tirx

import heron_tune

BATCH, HEADS, KV_HEADS, TOKENS, HEAD = 1, 8, 2, 1024, 64
CAP, WINDOW = 30.0, 256

q = te.placeholder((BATCH, TOKENS, HEADS, HEAD), "float16", "q")
k, v = (te.placeholder((BATCH, TOKENS, KV_HEADS, HEAD), "float16", name) for name in "kv")
slopes = te.placeholder((HEADS,), "float32", "slopes")
d, j1, j2, j3 = (te.reduce_axis((0, size)) for size in (HEAD, TOKENS, TOKENS, TOKENS))
rows, group = (BATCH, HEADS, TOKENS), HEADS // KV_HEADS


def dot(b, h, i, j):
    return te.sum(q[b, i, h, d].astype("float32") * k[b, j, h // group, d].astype("float32"), d)


def score(b, h, i, j):
    capped = CAP * te.tanh(dots[b, h, i, j] * HEAD**-0.5 / CAP)
    biased = capped - slopes[h] * (i - j).astype("float32")
    return te.if_then_else(te.all(j <= i, i - j < WINDOW), biased, tirx.const(float("-inf")))


def mean(b, i, h, e):
    return te.sum(weights[b, h, i, j3] / row_sum[b, h, i] * v[b, j3, h // group, e].astype("float32"), j3)


dots = te.compute((*rows, TOKENS), dot)
scores = te.compute((*rows, TOKENS), score)
row_max = te.compute(rows, lambda b, h, i: te.max(scores[b, h, i, j1], j1))
weights = te.compute((*rows, TOKENS), lambda b, h, i, j: te.exp(scores[b, h, i, j] - row_max[b, h, i]))
row_sum = te.compute(rows, lambda b, h, i: te.sum(weights[b, h, i, j2], j2))
means = te.compute(q.shape, mean)
output = te.compute(q.shape, lambda *at: means(*at).astype("float16"), "windowed")

if __name__ == "__main__":
    result = heron_tune.tune_compute(output, [q, k, v, slopes], out="out/examples", max_trials=64)
    milliseconds = result.latency_ms or result.estimate_ms
    print(f"{result.family} kernel on the {result.device}: {milliseconds:.4f} ms ({result.source})")
