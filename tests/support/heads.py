"""Tiny MTP and EAGLE-3 heads in their published layouts, each with a reference made of Transformers' layers.

A reference takes token ids and the hidden state that goes before each, and returns logits and the states for the next
draft. As in vLLM, the target's hidden state i goes with token i + 1, at position i.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.support import tiny


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")


def _randomized(module, generator, norm_mean=1):
    for parameter in module.requires_grad_(False).parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5, generator=generator)
        else:
            parameter.normal_(norm_mean, 0.2, generator=generator)
    return module


class MTP:
    """Writes a target with its head. The head's layer is that of a second model, which has only one."""

    def __init__(self, folder, name):
        family, config = tiny.RECENT_MODELS[name]
        self.folder = tiny.write_model(folder / "target", family, dtype="float32", **config)
        self.target, is_qwen = load(self.folder), name.startswith("qwen")
        one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
        config = config | one_layer | {"num_hidden_layers": 1}
        second = tiny.write_model(folder / "layer", family, dtype="float32", seed=1, **config)
        self._model, self._recycles_normed = load(second).model, name != "glm4.5"
        norm, width, generator = self._model.norm, self.target.config.hidden_size, torch.Generator().manual_seed(2)
        self._enorm, self._hnorm = (
            _randomized(type(norm)(width, self.target.config.rms_norm_eps), generator, not is_qwen) for _ in range(2)
        )
        self._projection = _randomized(torch.nn.Linear(2 * width, width, bias=False), generator)

        extra = "model.layers.2"
        prefix, *names = (
            ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
            if is_qwen
            else (extra, f"{extra}.enorm", f"{extra}.hnorm", f"{extra}.eh_proj", f"{extra}.shared_head.norm")
        )
        modules = [self._enorm, self._hnorm, self._projection, norm]
        if not is_qwen:
            names += [f"{extra}.embed_tokens", f"{extra}.shared_head.head"]
            modules += [self.target.model.embed_tokens, self.target.lm_head]
        head = {f"{name}.weight": module.weight for name, module in zip(names, modules, strict=True)}
        for key, tensor in load_file(second / "model.safetensors").items():
            if ".layers.0" in key:
                head[prefix + key.partition(".layers.0")[2]] = tensor
        edit_tensors(self.folder, lambda tensors: tensors.update(head))
        self.speculative_config, self.target_ids = {"method": "mtp"}, torch.arange(tiny.VOCABULARY)

    def states(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def __call__(self, tokens, states):
        embedded = self.target.model.embed_tokens(torch.tensor(tokens))
        x, before_norm = self._projection(torch.cat([self._enorm(embedded), self._hnorm(states)], -1)), []
        with self._model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0][0])):
            normed = self._model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return self.target.lm_head(normed), normed if self._recycles_normed else before_norm[0]


class Eagle3(torch.nn.Module):
    """Its modules have the names of the checkpoint's tensors. `options` go into config.json."""

    def __init__(self, folder, target, *, speculators=False, embedding=None, kind="llama", depth=1, **options):
        super().__init__()
        self._outside, self.folder, self.options = [load(target)], target, options
        width, count = self.target.config.hidden_size, self.target.config.num_hidden_layers
        self._layer_ids = options.get("eagle_aux_hidden_state_layer_ids", [2, count // 2, count - 3])
        self._norm_before_residual = options.get("norm_before_residual", speculators)
        size, inputs = options.get("draft_vocab_size", tiny.VOCABULARY), len(self._layer_ids) * width
        shape = {"hidden_size": width, "intermediate_size": 192, "num_hidden_layers": depth, "head_dim": 32}
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": tiny.VOCABULARY}
        config = (LlamaConfig if kind == "llama" else Qwen3Config)(**shape, max_position_embeddings=16)
        config._attn_implementation = "sdpa"  # which is causal without a mask

        def norm(width):
            return llama.LlamaRMSNorm(width, config.rms_norm_eps)

        layer_class = llama.LlamaDecoderLayer if kind == "llama" else qwen3.Qwen3DecoderLayer
        self.layers = torch.nn.ModuleList(layer_class(config, index) for index in range(depth))
        first, self.rope = self.layers[0], llama.LlamaRotaryEmbedding(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
        first.hidden_norm, self.norm = norm(width), norm(width)
        self.fc, self.lm_head = torch.nn.Linear(inputs, width, bias=False), torch.nn.Linear(width, size, bias=False)
        self.input_norm = norm(inputs) if options.get("norm_before_fc") else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(norm(width) for _ in self._layer_ids if options.get("fc_norm"))
        self.embed_tokens = torch.nn.Embedding(tiny.VOCABULARY, width)
        generator = torch.Generator().manual_seed(3)
        _randomized(self, generator)
        if embedding != "own":
            self.embed_tokens.weight.copy_(self.target.get_input_embeddings().weight)
        self.target_ids = torch.randperm(tiny.VOCABULARY, generator=generator)[:size].sort().values

        tensors = {name: each for name, each in self.state_dict().items() if embedding or "embed_tokens" not in name}
        tensors["d2t"] = self.target_ids - torch.arange(size)
        tensors["t2d"] = torch.isin(torch.arange(tiny.VOCABULARY), self.target_ids)
        if speculators:
            content = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
            content["transformer_layer_config"] = config.to_dict()
        else:
            content = config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
            tensors = {name.replace("layers.0", "midlayer"): each for name, each in tensors.items()}
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(content | options))
        self.speculative_config = {"method": "eagle3", "model": str(folder)}

    @property
    def target(self):
        return self._outside[0]

    def states(self, tokens):
        inputs = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        joined = self.input_norm(torch.cat([inputs[layer][0] for layer in self._layer_ids], -1))
        if self.fc_norm:
            parts = joined.chunk(len(self.fc_norm), -1)
            joined = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(joined)

    def forward(self, tokens, states):
        first, rope = self.layers[0], self.rope(states, torch.arange(len(tokens))[None])
        normed = first.hidden_norm(states)
        h = torch.cat([first.input_layernorm(self.embed_tokens(torch.tensor(tokens))), normed], -1)
        x = (normed if self._norm_before_residual else states) + first.self_attn(h[None], rope, None)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in self.layers[1:]:
            x = layer(x, position_embeddings=rope)
        return self.lm_head(self.norm(x[0])), self.norm(x[0]) if self.options.get("norm_output") else x[0]
