"""What a model's work costs on a card, from arithmetic alone. Times are in seconds."""

from typing import NamedTuple

from epd_proxy.errors import ConfigError
from epd_proxy.planning.architecture import Architecture
from epd_proxy.planning.card import Card, Costs, cost_table
from epd_proxy.planning.recording import Item
from epd_proxy.wire.body import Json


class Gpu(NamedTuple):
    """A card's figures, from its maker's data sheet."""

    gib: float  # The memory that a program can use.
    teraflops: float  # Dense, in BF16.
    memory_gb_s: float
    link_gb_s: float  # To another card, in one direction.
    is_large: bool = False  # Whether vLLM gives it larger batches by default.


GPUS = {
    "l4": Gpu(22.5, 121, 300, 25),
    "l40s": Gpu(45, 362, 864, 25),
    "a100-40gb": Gpu(40, 312, 1555, 300),
    "a100": Gpu(80, 312, 2039, 300),
    "h100": Gpu(80, 989, 3350, 450, True),
    "h200": Gpu(140, 989, 4800, 450, True),
    "b200": Gpu(179, 2250, 7700, 900, True),
}
# The fractions of a card's peak that kernels reach, and the time each layer adds to a step.
_MATRICES, _ATTENTION, _VISION, _MEMORY = 0.67, 0.6, 0.45, 0.85
_LAYER_SECONDS, _VISION_LAYER_SECONDS = 35e-6, 50e-6
_USED_MEMORY, _WORKSPACE_BYTES = 0.9, 3.3e9  # The first is vLLM's --gpu-memory-utilization.
_LEAST_CACHE_TOKENS = 4096
FRAMES_PER_TOKEN = 2  # Of a video.
# A server is slower than the sum of its kernels, by 12% to 56% in published runs.
ALLOWANCE = 1.3
# These do not depend on the card. The two rates are in bytes a second.
_CALL_SECONDS, _FRONT_END_SECONDS, _STORE_RATE, _HANDOFF_RATE = 0.005, 35e-6, 4e9, 25e9


class Roofline:
    def __init__(self, model: Architecture, gpu: Gpu, tp: int) -> None:
        """`tp` cards make one worker. Raises ConfigError if the model does not fit them."""
        text, self._model, self._gpu = model.text_config, model, gpu
        width, layers, heads = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
        if heads % tp:
            raise ConfigError(f"--tp must divide the model's {heads} attention heads")
        head, kv_heads = text.head_dim or width // heads, text.num_key_value_heads or heads
        self._experts = text.experts or 1
        self._used_part = min(text.num_experts_per_tok / self._experts, 1)
        inner = (text.experts and text.moe_intermediate_size) or text.intermediate_size
        expert, vocabulary = 3 * width * inner * layers, text.vocab_size * width
        shared_experts = expert * (text.n_shared_experts or 0)
        always = 2 * width * head * (heads + kv_heads) * layers + shared_experts
        flops, memory = gpu.teraflops * 1e12 * tp, gpu.memory_gb_s * 1e9 * tp * _MEMORY
        always_bytes = always * model.weight_bytes + 2 * vocabulary
        expert_bytes = expert * self._experts * model.weight_bytes
        self._always, self._all_experts = always_bytes / memory, expert_bytes / memory
        self._layers = layers * _LAYER_SECONDS
        self._token = 2 * (always + expert * self._experts * self._used_part) / (flops * _MATRICES)
        self._token += 8 * layers * width * (tp - 1) / tp / (gpu.link_gb_s * 1e9)
        self._pair = 2 * layers * heads * head / (flops * _ATTENTION)
        self._kv_bytes = 4 * layers * head * max(kv_heads, tp)  # Each card holds one head at least.
        self._context = self._kv_bytes / memory
        self._item, self._media_token, self._media_pair, vision_bytes = self._vision()
        weights = always_bytes + expert_bytes + vision_bytes
        weights += 0 if text.tie_word_embeddings else 2 * vocabulary
        room = (gpu.gib * 2**30 * _USED_MEMORY - _WORKSPACE_BYTES) * tp - weights
        self.kv_tokens = int(room / self._kv_bytes)
        if self.kv_tokens < _LEAST_CACHE_TOKENS:
            raise ConfigError(
                f"the model does not fit: its weights take {weights / 2**30:,.0f} GiB, and a "
                f"worker has {gpu.gib * tp:g} GiB for them and its KV cache. "
                "Give a larger --tp or --card."
            )

    def prefill(self, tokens: int) -> float:
        computing, reading = tokens * self._token, self._reading(tokens)
        # Each expert gets few tokens, so reading its weights does not overlap with computing.
        matrices = computing + reading if self._experts > 1 else max(computing, reading)
        return self._layers + matrices + self._pair * tokens**2

    def decode(self, batch: int, context: int) -> float:
        return self._layers + self._reading(batch) + batch * (self._token + context * self._context)

    def encode(self, tokens: float) -> float:
        return self._item + tokens * self._media_token + tokens**2 * self._media_pair

    def kernel_times(self) -> Json:
        encode = self.encode if self._model.vision_config else None
        return cost_table(self.kv_tokens, self.prefill, self.decode, encode)

    def card(self) -> Card:
        vision, width = self._model.vision_config, self._model.text_config.hidden_size
        # The model's tokens in a megapixel, and in the unit that costs are given for.
        megapixel = 1e6 / vision.pixels_per_token if vision else 0
        unit = megapixel / Item(0, 10**6, 0).tokens
        embedding_bytes = 2 * width * (1 + len(vision.deepstack_visual_indexes)) if vision else 0
        kernels = Costs(
            step=self._layers + self._reading(1),
            decode_sequence=self._token,
            context_token=self._context,
            prefill_token=self._token,
            attention_pair=self._pair,
            encode_item=self._item,
            picture_megapixel=self._media_token * megapixel,
            clip_megapixel=self._media_token * megapixel / FRAMES_PER_TOKEN,
            picture_pair=self._media_pair * unit**2,
        )
        costs = Costs(*(ALLOWANCE * each for each in kernels))._replace(
            call=_CALL_SECONDS,
            front_end_token=_FRONT_END_SECONDS,
            load_token=embedding_bytes * unit / _STORE_RATE,
            handoff_token=self._kv_bytes / _HANDOFF_RATE,
        )
        batches = (1024, 8192) if self._gpu.is_large else (Card.sequences, Card.batch_tokens)
        unread = ALLOWANCE * self._all_experts * (1 - self._used_part)
        return Card(costs, self.kv_tokens, *batches, other_experts=(unread, self._used_part))

    def _reading(self, tokens: int) -> float:
        """The time to read the weights that so many tokens use."""
        return self._always + self._all_experts * (1 - (1 - self._used_part) ** tokens)

    def _vision(self) -> tuple[float, float, float, float]:
        """The tower's seconds per item, token and token pair, and its bytes. One card runs it."""
        if (vision := self._model.vision_config) is None:
            return 0, 0, 0, 0
        width, patches = vision.width, vision.spatial_merge_size**2
        is_glm = self._model.text_config.model_type.startswith("glm")
        inner = (vision.out_hidden_size if is_glm else vision.intermediate_size) or 4 * width
        matrices = 3 if vision.hidden_act == "silu" else 2
        blocks = vision.depth * width * (4 * width + matrices * inner)
        merger = patches * width * (patches * width + self._model.text_config.hidden_size)
        mergers = merger * (1 + len(vision.deepstack_visual_indexes))
        attending = len(vision.fullatt_block_indexes or range(vision.depth))
        flops = self._gpu.teraflops * 1e12 * _VISION
        return (
            vision.depth * _VISION_LAYER_SECONDS,
            2 * (blocks * patches + mergers) / flops,
            4 * attending * width * patches**2 / flops,
            2 * (blocks + mergers),
        )
