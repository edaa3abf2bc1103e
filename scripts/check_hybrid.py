"""The hybrid models' equations, one token at a time, and the mistakes that each checkpoint catches.

Usage: check_hybrid.py CHECKPOINT_DIR

Prints how far the equations are from expected.json, then how far each deliberate mistake puts them.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import layer_norm, pad, silu, softplus

TOLERANCE = 2e-3
T = TypeVar("T")


class Model:
    """What both families share. Activations are [tokens, ...]."""

    def __init__(self, config: dict, weights: dict[str, Tensor], mistake: str | None) -> None:
        self.config, self.weights, self.mistake = config, weights, mistake
        self.mistakes: dict[str, None] = {}
        self.closest_call = torch.inf

    def unless(self, mistake: str, right: T, wrong: T) -> T:
        self.mistakes[mistake] = None
        return wrong if mistake == self.mistake else right

    def top(self, scores: Tensor, count: int) -> Tensor:
        """The best columns of each row; notes how narrowly any was chosen."""
        ranked, columns = scores.sort(descending=True)
        if count < scores.shape[1]:
            gaps = (ranked[:, count - 1] - ranked[:, count]).nan_to_num(torch.inf)
            self.closest_call = min(self.closest_call, float(gaps.min()))
        return columns[:, :count]

    def linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def rms(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.rms(x) * self.weights[f"{name}.weight"]

    def convolve(self, name: str, x: Tensor) -> Tensor:
        taps = self.weights[f"{name}.weight"][:, 0]
        taps = self.unless("convolution taps reversed", taps, taps.flip(-1))
        windows = pad(x, (0, 0, taps.shape[1] - 1, 0)).unfold(0, taps.shape[1], 1).clone()
        windows[150, :, :-1] *= self.unless("convolution state lost after the prompt", 1, 0)
        y = (windows * taps).sum(-1)
        return self.unless("no SiLU after the convolution", silu(y), y)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """q, k and v are [tokens, heads, width]; log_decay is that too, or has width 1."""
        unit_q, unit_k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = self.unless("q not normalised", unit_q, q) * self.unless("q not scaled", q.shape[-1] ** -0.5, 1)
        k = self.unless("k not normalised", unit_k, k / k.norm(dim=-1).max())
        decay = self.unless("no decay", log_decay, 0 * log_decay).exp()
        decay = self.unless("decay 1% too fast", decay, decay**1.01)
        beta = self.unless("beta is 1", beta, torch.ones_like(beta))
        state, outputs = torch.zeros(v.shape[1], k.shape[2], v.shape[2]), []
        for t in range(len(q)):
            state = state * self.unless("state lost at token 64", 1, t != 64)
            state = state * self.unless("state lost after the prompt", 1, t != 150)
            state = self.unless("state rounded to BF16", state, state.bfloat16().float())
            decayed = state * decay[t, :, :, None]
            recalled = torch.einsum("hk,hkv->hv", k[t], self.unless("recall before decay", decayed, state))
            error = v[t] - self.unless("no delta term", recalled, 0)
            state = decayed + k[t, :, :, None] * (beta[t, :, None] * error)[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[t], self.unless("output before the write", state, decayed)))
        return torch.stack(outputs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        scores = torch.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
        return torch.einsum("hts,shd->thd", scores.masked_fill(~visible, -1e30).softmax(-1), v).flatten(1)

    def route(self, chosen: Tensor, scores: Tensor, experts: list[Tensor]) -> Tensor:
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = self.unless("expert weights not renormalised", shares / shares.sum(-1, keepdim=True), shares)
        return torch.einsum("te,etd->td", shares, torch.stack(experts))


class Glm(Model):
    def mlp(self, name: str, x: Tensor) -> Tensor:
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        kind = "routed" if ".experts." in name else "shared" if "shared" in name else "dense"
        limit = self.unless(f"no clamp in the {kind} MLP", self.config["swiglu_limit"], torch.inf)
        gate = gate.clamp(self.unless("gate clamped below too", -torch.inf, -limit), limit)
        gate = self.unless("clamp after SiLU", silu(gate), silu(self.linear(f"{name}.gate_proj", x)).clamp(max=limit))
        return self.linear(f"{name}.down_proj", gate * up.clamp(-limit, limit))

    def feed_forward(self, layer: str, x: Tensor) -> Tensor:
        name, x = f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x)
        if f"{name}.gate.weight" not in self.weights:
            return self.mlp(name, x)
        scores = self.linear(f"{name}.gate", x).sigmoid()
        bias = self.unless("no router bias", self.weights[f"{name}.gate.e_score_correction_bias"], 0)
        chosen = self.top(scores + bias, self.config["num_experts_per_tok"])
        routed = self.route(chosen, scores, [self.mlp(f"{name}.experts.{e}", x) for e in range(scores.shape[1])])
        return routed * self.config["routed_scaling_factor"] + self.mlp(f"{name}.shared_experts", x)

    def kda(self, name: str, x: Tensor) -> Tensor:
        sizes = self.config["linear_attn_config"]
        shape = (len(x), sizes["num_heads"], sizes["head_dim"])
        q, k, v = (self.convolve(f"{name}.{p}_conv1d", self.linear(f"{name}.{p}_proj", x)).view(shape) for p in "qkv")
        forget, gate = (self.linear(f"{name}.{p}_b_proj", self.linear(f"{name}.{p}_a_proj", x)) for p in "fg")
        forget = (forget + self.unless("no dt_bias", self.weights[f"{name}.dt_bias"], 0)).view(shape)
        rate = self.unless("no A_log", self.weights[f"{name}.A_log"].exp()[:, None], 1)
        bounded = sizes["gate_lower_bound"] * (rate * forget).sigmoid()
        log_decay = self.unless("softplus decay, as in Qwen", bounded, -rate * softplus(forget))
        log_decay = self.unless("one decay per head", log_decay, log_decay.mean(-1, keepdim=True))
        out = self.delta_rule(q, k, v, log_decay, self.linear(f"{name}.b_proj", x).sigmoid())
        gate = self.unless("SiLU output gate, as in Qwen", gate.sigmoid(), silu(gate))
        return self.linear(f"{name}.o_proj", self.norm(f"{name}.o_norm", out).flatten(1) * gate)

    def select(self, name: str, x: Tensor, query_latent: Tensor) -> Tensor:
        """Which tokens each token attends to."""
        size, width, w = self.config["index_kpool"], self.config["index_head_dim"], self.weights
        count, pools = len(x), len(x) // size
        bias = self.unless("no indexer norm bias", w[f"{name}.k_norm.bias"], None)
        keys = layer_norm(self.linear(f"{name}.wk", x), [width], w[f"{name}.k_norm.weight"], bias, 1e-6)
        gates = x @ w[f"{name}.index_kpool_compress_gate"].T * self.unless("no pooling gate", 1, 0)
        keys, gates = (rows[: pools * size].view(pools, size, width) for rows in (keys, gates))
        gates = gates + self.unless("no pooling position bias", w[f"{name}.index_kpool_compress_ape"], 0)
        pooled = (gates.softmax(1) * keys).sum(1)
        matches = self.linear(f"{name}.wq_b", query_latent).view(count, -1, width) @ pooled.T
        matches = self.unless("no ReLU in the indexer", matches.relu(), matches)
        scores = torch.einsum("th,thp->tp", self.linear(f"{name}.weights_proj", x), matches)
        scores = scores * (width * matches.shape[1]) ** -0.5
        token = torch.arange(count)
        complete = (token[:, None] + self.unless("a pool counts one token late", 1, 0)) // size
        scores = scores.masked_fill(torch.arange(pools) >= complete, -torch.inf)
        budget = self.config["index_topk"] // size - self.unless("one pool too few", 0, 1)
        best = self.top(scores, self.unless("dense attention", budget, pools))
        picked = torch.zeros(count, pools + 1, dtype=torch.bool).scatter(1, best, True)[:, token // size]
        in_tail = token // size >= complete
        return torch.where(in_tail, self.unless("no tail", True, False), picked).tril()

    def sparse_attention(self, name: str, x: Tensor) -> Tensor:
        heads, width = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        query_latent = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x))
        latent = self.norm(f"{name}.kv_a_layernorm", self.linear(f"{name}.kv_a_proj_with_mqa", x))
        q = self.linear(f"{name}.q_b_proj", query_latent).view(len(x), heads, -1)
        kv = self.linear(f"{name}.kv_b_proj", latent).view(len(x), heads, -1)
        visible = self.select(f"{name}.indexer", x, query_latent)
        return self.linear(f"{name}.o_proj", self.attend(q, kv[..., :width], kv[..., width:], visible))

    def mix_tokens(self, layer: str, x: Tensor) -> Tensor:
        mixer = self.kda if f"{layer}.self_attn.A_log" in self.weights else self.sparse_attention
        return mixer(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x))

    def hyper_connect(self, layer: str, part: str, streams: Tensor, body: Callable[[str, Tensor], Tensor]) -> Tensor:
        n, eps = self.config["hc_mult"], self.config["hc_eps"]
        fn, base, scale = (self.weights[f"{layer}.hc_{part}_{name}"] for name in ("fn", "base", "scale"))
        normed = self.unless("streams normalised apart", self.rms(streams.flatten(1)), self.rms(streams).flatten(1))
        scale = self.unless("no hc scale", scale, scale * 0 + 1).repeat_interleave(torch.tensor([n, n, n * n]))
        pre, post, mix = (normed @ fn.T * scale + self.unless("no hc base", base, 0)).split([n, n, n * n], -1)
        mix = mix.reshape(-1, n, n).softmax(-1) + eps
        for turn in range(self.config["hc_sinkhorn_iters"] - self.unless("one Sinkhorn round too few", 0, 1)):
            if turn:
                mix = mix / (mix.sum(-1, keepdim=True) + eps)
            mix = mix / (mix.sum(-2, keepdim=True) + eps)
        out = body(layer, ((pre.sigmoid() + eps)[..., None] * streams).sum(1))
        post = self.unless("post gate not doubled", 2, 1) * post.sigmoid()
        return post[..., None] * out[:, None] + self.unless("mix not transposed", mix.mT, mix) @ streams

    def hidden(self, ids: Tensor) -> Tensor:
        streams = self.weights["embed_tokens.weight"][ids, None].repeat(1, self.config["hc_mult"], 1)
        for index in range(self.config["num_hidden_layers"]):
            streams = self.hyper_connect(f"layers.{index}", "attn", streams, self.mix_tokens)
            streams = self.hyper_connect(f"layers.{index}", "ffn", streams, self.feed_forward)
        return self.norm("norm", self.unless("first stream for the mean", streams.mean(1), streams[:, 0]))

    def draft(self, next_embeddings: Tensor, hidden: Tensor) -> Tensor:
        layer = f"layers.{self.config['num_hidden_layers']}"
        halves = [self.norm(f"{layer}.enorm", next_embeddings), self.norm(f"{layer}.hnorm", hidden)]
        x = self.linear(f"{layer}.eh_proj", torch.cat(halves, -1))
        x = x + self.mix_tokens(layer, x)
        return self.norm(f"{layer}.shared_head.norm", x + self.feed_forward(layer, x))


class Qwen(Model):
    def norm(self, name: str, x: Tensor) -> Tensor:
        kind = "q and k" if "self_attn" in name else "layer"
        return self.rms(x) * (self.weights[f"{name}.weight"] + self.unless(f"{kind} norms lack the 1", 1, 0))

    def mlp(self, name: str, x: Tensor) -> Tensor:
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", silu(gate) * up)

    def expert(self, name: str, index: int, x: Tensor) -> Tensor:
        if f"{name}.gate_up_proj" not in self.weights:
            return self.mlp(f"{name}.{index}", x)
        gate, up = (x @ self.weights[f"{name}.gate_up_proj"][index].T).chunk(2, -1)
        inner = self.unless("gate and up swapped", silu(gate) * up, silu(up) * gate)
        return inner @ self.weights[f"{name}.down_proj"][index].T

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        if "num_experts" not in self.config:
            return self.mlp(name, x)
        scores = self.linear(f"{name}.gate", x).softmax(-1)
        experts = [self.expert(f"{name}.experts", index, x) for index in range(scores.shape[1])]
        gate = self.unless("shared expert not gated", self.linear(f"{name}.shared_expert_gate", x).sigmoid(), 1)
        chosen = self.top(scores, self.config["num_experts_per_tok"])
        return self.route(chosen, scores, experts) + gate * self.mlp(f"{name}.shared_expert", x)

    def gated_delta(self, name: str, x: Tensor) -> Tensor:
        key_heads, heads = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        key_width = key_heads * self.config["linear_key_head_dim"]
        mixed = self.convolve(f"{name}.conv1d", self.linear(f"{name}.in_proj_qkv", x))
        q, k, v = mixed.tensor_split([key_width, 2 * key_width], -1)
        head = torch.arange(heads)
        owner = self.unless("key heads tiled, as in GGUF", head // (heads // key_heads), head % key_heads)
        q, k = (part.view(len(x), key_heads, -1)[:, owner] for part in (q, k))
        a, b, z = (self.linear(f"{name}.in_proj_{p}", x) for p in self.unless("a and b swapped", "abz", "baz"))
        step = softplus(a + self.unless("no dt_bias", self.weights[f"{name}.dt_bias"], 0))
        log_decay = -self.unless("no A_log", self.weights[f"{name}.A_log"].exp(), 1) * step
        out = self.delta_rule(q, k, v.view(len(x), heads, -1), log_decay[..., None], b.sigmoid())
        gate = self.unless("sigmoid output gate, as in GLM", silu(z), z.sigmoid()).view(out.shape)
        out = self.unless("gate before the norm", self.rms(out) * gate, self.rms(out * gate))
        weight = self.weights[f"{name}.norm.weight"] + self.unless("1 added to the gated norm", 0, 1)
        return self.linear(f"{name}.out_proj", (out * weight).flatten(1))

    def rotate(self, x: Tensor) -> Tensor:
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * self.unless("RoPE on the whole head", rope["partial_rotary_factor"], 1)) // 2
        angle = torch.arange(len(x))[:, None, None] * rope["rope_theta"] ** -(torch.arange(half) / half)
        a, b, rest = x.tensor_split([half, 2 * half], -1)
        a, b = self.unless("interleaved RoPE", (a, b), (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]))
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin(), rest], -1)

    def gated_attention(self, name: str, x: Tensor) -> Tensor:
        count, heads, width = len(x), self.config["num_attention_heads"], self.config["head_dim"]
        both, k, v = (self.linear(f"{name}.{p}_proj", x) for p in "qkv")
        by_head, by_half = both.view(count, heads, 2, width).unbind(2), both.view(count, 2, heads, width).unbind(1)
        q, gate = self.unless("all queries before all gates", by_head, by_half)
        k, v = (p.view(count, -1, width).repeat_interleave(heads * width // p.shape[1], 1) for p in (k, v))
        q, k = self.rotate(self.norm(f"{name}.q_norm", q)), self.rotate(self.norm(f"{name}.k_norm", k))
        out = self.attend(q, k, v, torch.ones(count, count, dtype=torch.bool).tril())
        return self.linear(f"{name}.o_proj", out * self.unless("attention not gated", gate.flatten(1).sigmoid(), 1))

    def block(self, layer: str, x: Tensor) -> Tensor:
        normed = self.norm(f"{layer}.input_layernorm", x)
        if f"{layer}.linear_attn.A_log" in self.weights:
            x = x + self.gated_delta(f"{layer}.linear_attn", normed)
        else:
            x = x + self.gated_attention(f"{layer}.self_attn", normed)
        return x + self.feed_forward(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))

    def hidden(self, ids: Tensor) -> Tensor:
        x = self.weights["embed_tokens.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            x = self.block(f"layers.{index}", x)
        return self.norm("norm", x)

    def draft(self, next_embeddings: Tensor, hidden: Tensor) -> Tensor:
        halves = [self.norm("mtp.pre_fc_norm_embedding", next_embeddings), self.norm("mtp.pre_fc_norm_hidden", hidden)]
        return self.norm("mtp.norm", self.block("mtp.layers.0", self.linear("mtp.fc", torch.cat(halves, -1))))


def build(config: dict, stored: dict[str, Tensor], mistake: str | None = None) -> Glm | Qwen:
    weights = {name.removeprefix("model.language_model."): tensor.float() for name, tensor in stored.items()}
    return (Glm if "hc_mult" in config["text_config"] else Qwen)(config["text_config"], weights, mistake)


def token_logprobs(model: Model, states: Tensor, following: Tensor) -> Tensor:
    return model.linear("lm_head", states).log_softmax(-1).gather(1, following[:, None])[:, 0]


def draft_logprobs(model: Glm | Qwen, ids: Tensor) -> list[float | None]:
    """The MTP layer's log-probability of each token, from the state two tokens before it."""
    states = model.draft(model.weights["embed_tokens.weight"][ids[1:]], model.hidden(ids)[:-1])
    return [None, None, *(round(score, 6) for score in token_logprobs(model, states[:-1], ids[2:]).tolist())]


def main() -> None:
    folder = Path(sys.argv[1])
    config, expected = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "expected"))
    stored = load_file(folder / "model.safetensors")
    ids, scores = torch.tensor(expected["prompt"] + expected["greedy"]), torch.tensor(expected["token_logprobs"][1:])

    def distance(model: Glm | Qwen) -> float:
        return float((token_logprobs(model, model.hidden(ids[:-1]), ids[1:]) - scores).abs().max())

    model = build(config, stored)
    print(f"{(error := distance(model)):9.6f} as written")
    assert error < TOLERANCE / 10
    for error, mistake in sorted((distance(build(config, stored, m)), m) for m in model.mistakes):
        print(f"{error:9.6f} {mistake}{'' if error > TOLERANCE else ': NOT CAUGHT'}")


if __name__ == "__main__":
    main()
