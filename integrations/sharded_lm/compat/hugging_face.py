"""How Hugging Face names the layers of mlx-lm's models, for those that tests hold to its logits."""

from dataclasses import dataclass, field
from typing import Any

from mlx.nn import Module

# mlx-lm keeps all experts of a block in one layer of this name.
STACK = "switch_mlp"


@dataclass(frozen=True)
class Architecture:
    """Names that are not given here are the same in both libraries."""

    # The class of transformers that holds the language model alone.
    causal_lm: str
    # The module of a block that holds the router and the experts.
    mixture: str = "mlp"
    # An expert's layers, by mlx-lm's name.
    expert_layers: dict[str, str] = field(default_factory=dict)
    # What mlx-lm puts before the language model's names, in a model that also reads images.
    wrapper: str = ""

    def expert(self, path: str, number: int) -> str:
        """The name of one expert's part of the stacked layer `path`."""
        mixture, _, layer = path.partition(f".{STACK}.")
        return f"{mixture}.experts.{number}.{self.expert_layers.get(layer, layer)}"


ARCHITECTURES = {
    "gemma3": Architecture("Gemma3ForCausalLM", wrapper="language_model."),
    "gemma3_text": Architecture("Gemma3ForCausalLM"),
    "llama": Architecture("LlamaForCausalLM"),
    "mistral": Architecture("MistralForCausalLM"),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        mixture="block_sparse_moe",
        expert_layers={"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    ),
    "phi3": Architecture("Phi3ForCausalLM"),
    "qwen2": Architecture("Qwen2ForCausalLM"),
    "qwen3": Architecture("Qwen3ForCausalLM"),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM"),
}


def type_of(model: Any) -> str:
    """Its `model_type`. A model with code of its own may claim any, so it gets that code's name."""
    package, _, module = type(model).__module__.rpartition(".")
    return str(getattr(model, "model_type", module)) if package == "mlx_lm.models" else module


def is_tied(model: Module) -> bool:
    """Whether a model of these architectures uses its embedding as its head."""
    return "lm_head" not in model.get("language_model", model)
