"""A tiny Qwen2.5-VL with seeded random weights and one token per byte."""

import json

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

SPECIAL = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else "
    "'<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant:"
)


def build(folder, *, tied=False, shard_size="1GB"):
    special = [f"<|{name}|>" for name in SPECIAL]
    ids = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    transformers.Qwen2Tokenizer(
        vocab=ids,
        merges=[],
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=special,
    ).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 784}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"max_pixels": 40000}))
    both = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=both
        | {
            "vocab_size": len(ids),
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": 2048,
            "bos_token_id": None,
            "eos_token_id": ids["<|im_end|>"],
            # With a small theta, a wrong position on any axis changes the answer.
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 50,
                "mrope_section": [4, 6, 6],
            },
        },
        vision_config=both
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1]},
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
        tie_word_embeddings=tied,
    )
    torch.manual_seed(7)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.generation_config.repetition_penalty = 1.05  # as in the published checkpoints
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder
