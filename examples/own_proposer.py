"""A drafter of your own: when a text is to be corrected, guess that most of it stays."""

from collections.abc import Sequence

from transformers import AutoTokenizer

from typedraft import LLM, SpeculativeConfig

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = (
    "The ferry leaves the harbour at nine every morning and retruns before dark. Tickets are sold "
    "at the kiosk by the gate, and bicycles travel free of charge."
)


class Original:
    """Proposes what follows the last output token in the original text."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def propose(self, prompt: Sequence[int], output: Sequence[int]) -> Sequence[int]:
        if not output:
            return self.tokens
        places = [index + 1 for index, token in enumerate(self.tokens) if token == output[-1]]
        nearest = min(places, key=lambda place: abs(place - len(output)), default=len(self.tokens))
        return self.tokens[nearest:]


proposer = Original(AutoTokenizer.from_pretrained(MODEL).encode(TEXT))
with LLM(MODEL, speculative_config=SpeculativeConfig(method="none", proposer=proposer)) as llm:
    result = llm.complete(
        TEXT, system="Repeat the user's text with its spelling corrected.", max_tokens=80
    )
    print(result.text)
    print(f"{result.usage.output_tokens} tokens in {result.usage.steps} steps")
    print(llm.stats().acceptance_by_proposer)
