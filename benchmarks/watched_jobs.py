"""Jobs that go wrong slowly, for watching.py and the GPU tests. They know nothing of millpond."""

import argparse
import time

import torch

STEPS = 40


class Lora:
    """Fine-tunes a small random Llama. Its steps wait for Python, so any cost on the host shows."""

    def __init__(self) -> None:
        import peft
        import transformers

        shape = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=12,
            num_attention_heads=8,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            base = transformers.LlamaForCausalLM(shape).to(torch.bfloat16)
            self.tokens = torch.randint(shape.vocab_size, (2, 256))
        adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        self.model = peft.get_peft_model(base, adapters).train()
        self.optimizer = torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)
        self.losses: list[torch.Tensor | float] = []

    def train(self, steps: int, keeps_tensors: bool = False) -> float:
        """The seconds for each step."""
        start = time.perf_counter()
        for _ in range(steps):
            loss = self.model(input_ids=self.tokens, labels=self.tokens).loss  # The leak's line.
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            value = loss.item()
            self.losses.append(loss if keeps_tensors else value)
        return (time.perf_counter() - start) / steps


def make_cycles() -> None:
    """Each step's GiB is garbage after it, but Python sees too few objects to collect them."""
    capacity = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(3.5 * 2**30 / capacity)
    for _ in range(STEPS // 2):
        state: dict[str, object] = {"batch": torch.empty(2**30, dtype=torch.uint8, device="cuda")}
        state["itself"] = state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["lora", "leaking_lora", "cycles"])
    options = parser.parse_args()
    if options.job == "cycles":
        make_cycles()
    else:
        Lora().train(STEPS, keeps_tensors=options.job == "leaking_lora")
    print("finished")


if __name__ == "__main__":
    main()
