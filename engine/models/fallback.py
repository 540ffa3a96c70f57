"""Runs any other decoder-only model on transformers' own code, with our paged attention in it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from typedraft.decoding.errors import ModelError
from typedraft.decoding.sampler import Logits
from typedraft.engine.kernels.interface import Attention, Outputs
from typedraft.engine.kernels.reference import TorchOps
from typedraft.engine.models.spec import ModelSpec, refusal
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.lora import Adapter

UNSUPPORTED = {"s_aux": "attention sinks", "alibi": "ALiBi", "position_bias": "a position bias"}

_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
AttentionInterface.register("typedraft", lambda *a, **options: (_attend.get()(*a, **options), None))


@contextlib.contextmanager
def _attending(
    name: str, spec: ModelSpec, work: Callable[[Tensor, int, Attention], Tensor]
) -> Iterator[None]:
    """Sends each layer's queries, keys and values to `work`, once they are seen to be plain."""
    layer = 0

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Tensor:
        nonlocal layer
        for option, feature in UNSUPPORTED.items():
            if options.get(option) is not None:
                raise refusal(name, f"it uses {feature}, which paged attention here lacks")
        if not getattr(module, "is_causal", True):
            raise refusal(name, "its attention is not causal, so it cannot generate text")
        shapes = [(tensor.shape[1], tensor.shape[3]) for tensor in (q, k, v)]
        own = spec.attentions[min(layer, spec.last_layer)]
        wanted = [(heads, own.head_dim) for heads in (own.heads, own.kv_heads, own.kv_heads)]
        if shapes != wanted or layer > spec.last_layer:
            raise refusal(name, f"its attention heads, {shapes}, are not those in its config")
        attention = Attention(
            own.heads,
            own.kv_heads,
            own.head_dim,
            options.get("sliding_window") or own.window,
            scale=options.get("scaling"),
            softcap=options.get("softcap"),
        )
        qkv = torch.cat([q, k, v], 1)[0].transpose(0, 1).flatten(1).contiguous()
        attended, layer = work(qkv, layer, attention), layer + 1
        return attended.view(1, len(qkv), own.heads, own.head_dim)

    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)
    if layer != len(spec.layers):
        raise refusal(name, f"only {layer} of its {len(spec.layers)} layers are attention layers")


@dataclass(frozen=True)
class FallbackModel:
    spec: ModelSpec
    kernels: TorchOps
    name: str
    module: Any
    fits_a_graph: bool = False
    adapters: tuple[str, ...] = ()
    open_tower: None = None

    def forward(self, cache: Tensor, states: Tensor) -> Outputs[Tensor]:
        """The whole batch passes for one sequence. Only attention mixes tokens, and it is ours."""
        k, inputs, caches = self.kernels, self.kernels.inputs, self.spec.split_cache(cache)
        with _attending(
            self.name, self.spec, lambda qkv, i, a: k.attention(qkv, None, caches[i], a)
        ):
            logits: Tensor = self.module(
                input_ids=inputs.token_ids.long()[None],
                position_ids=inputs.positions.long()[None],
                logits_to_keep=inputs.logit_rows.long(),
                use_cache=False,
            ).logits[0]
        if len(logits) != len(inputs.logit_rows):  # some models compute every row regardless
            logits = k.select(logits)
        return Outputs(k.masked(logits.contiguous()))


def inspect_fallback(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """Builds and runs the model without any weights, to refuse it before they are downloaded."""
    name, trusted = checkpoint.name, checkpoint.trust_remote_code
    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(
                checkpoint.model_config, trust_remote_code=trusted
            )
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise refusal(
            name, f"transformers has no causal language model for it ({reason})"
        ) from None
    if any(isinstance(part, torch.nn.Conv1d) for part in module.get_decoder().modules()):
        raise refusal(name, "it has state-space or convolution layers, whose state is no KV cache")
    if not module.is_backend_compatible():
        raise refusal(name, "its code does not go through transformers' attention interface")
    module.set_attn_implementation("typedraft")
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    # Code that reads its own values, as expert routing does, fails here. It is checked when loaded.
    with (
        contextlib.suppress(RuntimeError, NotImplementedError),
        _attending(name, spec, lambda qkv, _, a: qkv.new_empty(len(qkv), a.heads * a.head_dim)),
    ):
        module(input_ids=ids, position_ids=ids, use_cache=False)


def load_fallback(
    checkpoint: Checkpoint, spec: ModelSpec, kernels: TorchOps, adapter: Adapter | None
) -> FallbackModel:
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.weights_folder,
            dtype=kernels.dtype,
            attn_implementation="eager",
            trust_remote_code=checkpoint.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # which would be code from the hub
            output_loading_info=True,
        )
    except Exception as error:
        raise ModelError(f"Cannot load the weights of {checkpoint.name!r}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"The weights of {checkpoint.name!r} lack {missing[0]}.")
    if adapter:
        _merge(adapter, module)
    return FallbackModel(spec, kernels, checkpoint.name, module.to(kernels.device).eval())


def _merge(adapter: Adapter, module: Any) -> None:
    parameters = dict(module.named_parameters())  # a tied head is not among them
    for name, place in adapter.tables.items():
        if name not in parameters or parameters[name].shape != place.shape:
            raise adapter.misfit(name)
        parameters[name].data.copy_(torch.from_numpy(place.read().astype("float32")))
    for name in adapter.targets:
        change = torch.from_numpy(adapter.change(name))
        if name not in parameters or parameters[name].shape != change.shape:
            raise adapter.misfit(name)
        parameters[name].data = (parameters[name].data + change).to(parameters[name].dtype)


def check_fallback(model: FallbackModel, paged_logits: Callable[[list[int]], Logits]) -> None:
    """Switches the model to paged attention, and refuses it if that changes its logits."""
    tokens = [index * 37 % model.spec.vocab_size for index in range(3, min(15, model.spec.context))]
    with torch.no_grad():
        ids = torch.tensor([tokens], device=model.kernels.device)
        own = model.module(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    model.module.set_attn_implementation("typedraft")
    is_exact = model.kernels.dtype == torch.float32 and model.kernels.cache_dtype == "float32"
    tolerance = 0.002 if is_exact else 0.15
    if not (torch.from_numpy(paged_logits(tokens)) - own).std() <= tolerance * own.std():
        raise refusal(model.name, "on a paged cache its logits differ from transformers' own")
