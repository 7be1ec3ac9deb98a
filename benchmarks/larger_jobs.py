"""Jobs for a card that is too small, with random weights, and the offloaders that apply to each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import cupy
import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

Step = Callable[[], Any]
VOCABULARY = 32000
DEVICE = "cuda"


@dataclasses.dataclass(frozen=True)
class Job:
    build: Callable[[int | None], Step]
    """With a number, the peer is to fit that many bytes fewer on the card."""
    share: float
    """Of its peak live bytes, which the card gets."""
    slowdown: float
    passes: float
    """A step may take `slowdown` times its time, and this many times that of the lacking bytes."""
    peer: str | None


JOBS: dict[str, Job] = {}


def job(share: float, slowdown: float = 1, passes: float = 0, peer: str | None = None) -> Any:
    def add(build: Callable[[int | None], Step]) -> None:
        JOBS[build.__name__] = Job(build, share, slowdown, passes, peer)

    return add


def _tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (rows, length), device=DEVICE)


def _made_on_gpu(make: Callable[[], Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.set_default_dtype(dtype)
    with torch.device(DEVICE):
        model = make()
    torch.set_default_dtype(torch.float32)
    return model


def _llama(width: int, layers: int, inner: int, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = LlamaConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        intermediate_size=inner,
        vocab_size=VOCABULARY,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        use_cache=False,
    )
    return _made_on_gpu(lambda: LlamaForCausalLM(config), dtype)


def _training(model: Any, optimizer: Any, passes: int = 1, autocast: bool = False) -> Step:
    batch = _tokens(4, 2048)

    def step() -> torch.Tensor:
        for _ in range(passes):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = model(batch, labels=batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _frozen_llama(lacking: int | None) -> Any:
    """The peer gets as few layers on the host as will do, spread evenly."""
    model = _llama(4096, 32, 14336).eval().requires_grad_(False)
    if lacking is None:
        return model
    from accelerate import dispatch_model

    layers = len(model.model.layers)
    count = lacking // sum(one.nbytes for one in model.model.layers[0].parameters()) + 2
    on_host = {index * layers // count for index in range(count)}
    places = {f"model.layers.{index}": "cpu" if index in on_host else 0 for index in range(layers)}
    others = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"
    return dispatch_model(model.cpu(), places | dict.fromkeys(others, 0))


@job(0.5, slowdown=1.15)
def lora(_lacking: int | None) -> Step:
    """Frozen weights are most of the memory, and products read each of them three times."""
    model = _llama(4096, 32, 14336)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    trained = [one for one in model.train().parameters() if one.requires_grad]
    return _training(model, torch.optim.AdamW(trained, 1e-5, fused=True))


@job(0.65, slowdown=1.35, peer="torchao's CPU optimiser")
def fine_tuning(lacking: int | None) -> Step:
    """The optimiser's state is large, and is used once in four passes."""
    model = _llama(2048, 20, 5632, torch.float32).train()
    model.gradient_checkpointing_enable()
    if lacking is None:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    else:
        from torchao.optim import CPUOffloadOptimizer

        optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5)
    return _training(model, optimizer, passes=4, autocast=True)


@job(0.5, slowdown=1.15, peer="accelerate")
def prefill(lacking: int | None) -> Step:
    model, batch = _frozen_llama(lacking), _tokens(4, 2048)
    return lambda: model(batch, logits_to_keep=1).logits.float().abs().mean()


@job(0.75, passes=1.25, peer="accelerate")
def decoding(lacking: int | None) -> Step:
    """Each token reads every weight once, so the link is the limit."""
    model, batch = _frozen_llama(lacking), _tokens(8, 1)
    return lambda: model(batch).logits.float().abs().mean()


@job(0.75, passes=4, peer="`save_on_cpu`")
def activations(lacking: int | None) -> Step:
    """With no checkpointing, little is cold for long."""
    model, batch = _llama(4096, 8, 14336).train(), _tokens(4, 2048)

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        return loss.detach()

    return step if lacking is None else _saving_on_cpu(step)


def _saving_on_cpu(step: Step) -> Step:
    def saving_step() -> Any:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return step()

    return saving_step


def varying_lengths() -> Callable[[int], Any]:
    """A step of a small model's training, on sequences of a given length."""
    model = _llama(2048, 8, 5632).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(length: int) -> torch.Tensor:
        batch = _tokens(8, length)
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def short_answer() -> Step:
    """Ten tokens of a small model, whose time is all the host's."""
    model, prompt = _llama(2048, 8, 5632).eval().requires_grad_(False), _tokens(8, 256)

    def step() -> torch.Tensor:
        tokens, cache = prompt, None
        for _ in range(10):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
        return tokens.sum()

    return step


def lookups(table: torch.Tensor, writes: bool) -> Step:
    """Small reads of a table, whose time is all the host's too."""
    rows = torch.randint(len(table), (64,), device=DEVICE)
    places = torch.randint(len(table), (2000,)).tolist()
    spare = torch.empty_like(table[:1])

    def step() -> torch.Tensor:
        for place in places:
            (table[place] if writes else spare[0]).copy_(table.index_select(0, rows)[0])
        return rows.sum()

    return step


@job(0.6, slowdown=1.15, peer="diffusers' group offloading")
def diffusion(lacking: int | None) -> Step:
    """A video transformer, whose products have a bias."""
    from diffusers import WanTransformer3DModel
    from diffusers.hooks import apply_group_offloading

    model = _made_on_gpu(
        lambda: WanTransformer3DModel(num_attention_heads=24, ffn_dim=12288, num_layers=20)
    )
    model.eval().requires_grad_(False)
    video = torch.randn(1, 16, 8, 64, 64, device=DEVICE, dtype=torch.bfloat16)
    text = torch.randn(1, 512, 4096, device=DEVICE, dtype=torch.bfloat16)
    moment = torch.tensor([500], device=DEVICE)
    if lacking is not None:
        apply_group_offloading(
            model.cpu(), "cuda", num_blocks_per_group=1, use_stream=True, record_stream=True
        )
    return lambda: model(video, moment, text).sample.float().abs().mean()


@job(0.6, slowdown=1.15, passes=1)
def cupy_projections(_lacking: int | None) -> Step:
    """CuPy alone: a stack of fixed matrices is applied to a batch, with a function in between."""
    random = cupy.random.RandomState(0)
    matrices = [random.standard_normal((6144, 6144), "float32") / 78 for _ in range(32)]
    batch = random.standard_normal((3072, 6144), "float32")

    def step() -> Any:
        values = batch
        for matrix in matrices:
            values = cupy.tanh(values @ matrix)
        return abs(values).mean()

    return step
