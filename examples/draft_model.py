"""Speeds up a larger model with a smaller one. The text is the same either way."""

from typedraft import LLM, SpeculativeConfig

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = "Explain in three sentences how a lighthouse warns ships."

CONFIGS = [
    SpeculativeConfig(method="none"),
    # "auto" asks the draft model only where looking in the prompt and in earlier outputs fails.
    SpeculativeConfig(
        method="auto", model="HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8"
    ),
]

for config in CONFIGS:
    with LLM(MODEL, speculative_config=config) as llm:
        result = llm.complete(PROMPT, max_tokens=96)
        speed = result.usage.output_tokens / result.usage.total_seconds
        print(f"{config.method}: {speed:.1f} tokens a second\n{result.text}")
        for name, counts in llm.stats().acceptance_by_proposer.items():
            print(f"  {name}: {counts.accepted} of {counts.drafted} guesses were right")
