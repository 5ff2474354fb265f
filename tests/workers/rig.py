"""Real workers behind a proxy, and the unsplit model that gives the reference answer."""

import base64
import io
import os
from contextlib import asynccontextmanager

import pytest
import torch
import transformers
from PIL import Image

from epd_proxy.workers.checkpoint import Checkpoint
from epd_proxy.workers.model import load_processor
from epd_proxy.workers.options import Options
from epd_proxy.workers.server import Worker
from tests.support import chat, data_url, probed, proxy_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def thorough(test):
    skip = pytest.mark.skipif(not os.environ.get("EPD_THOROUGH"), reason="set EPD_THOROUGH=1")
    return pytest.mark.thorough(pytest.mark.timeout(900)(skip(test)))


def worker(role, model, store, **options):
    return Worker(Options(role, str(model), store, served_model_name="m", **options))


def pair(model, store, **options):
    return [worker(role, model, store, **options) for role in ("encode", "decode")]


def noise(seed, size=(84, 56)):
    pixels = torch.randint(256, (*size[::-1], 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.byte().numpy())


def part(picture, **extra):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": data_url("image/png", file.getvalue())},
    } | extra


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def greedy(*parts, **fields):
    asked = {"temperature": 0, "max_tokens": 8, "logprobs": True, "return_token_ids": True}
    return chat(*parts, **asked | fields)


@asynccontextmanager
async def fleet(workers, metadata_format="json"):
    encoder, decoder = (one.serving("127.0.0.1", 0) for one in workers)
    async with encoder as encoder_url, decoder as decoder_url:
        pools = {"encode": {"workers": [encoder_url]}, "decode": {"workers": [decoder_url]}}
        settings = {"fleets": {"f": pools | {"metadata_format": metadata_format}}}
        async with proxy_for(settings) as client:
            client.encoder, client.decoder = encoder_url, decoder_url
            await probed(client.proxy)
            yield client


class Whole:
    def __init__(self, model, **processor_options):
        auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(model, dtype=torch.float32)
        self.processor = load_processor(Checkpoint(str(model)).folder, self.model.config)
        self.options = processor_options

    def generate(self, pictures, text="What is this?", max_tokens=8):
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self.processor(
            text=prompt, images=pictures or None, return_tensors="pt", **self.options
        )
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = inputs["input_ids"].shape[1]
        tokens = output.sequences[0, length:].tolist()
        steps = zip(output.logits, tokens, strict=True)
        return {
            "tokens": tokens,
            "logprobs": pytest.approx(
                [row[0].log_softmax(-1)[t].item() for row, t in steps], abs=1e-3
            ),
            "text": self.processor.decode(tokens, skip_special_tokens=True),
            "usage": (length, len(tokens)),
        }


def answer(reply):
    """Converts a reply to the form that `Whole.generate` returns, for comparison."""
    text = reply.text
    chunks = reply.events if reply.is_stream else [reply.json]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    usage = chunks[-1]["usage"]
    return {
        "tokens": [token for choice in choices for token in choice["token_ids"]],
        "logprobs": [one["logprob"] for choice in choices for one in choice["logprobs"]["content"]],
        "text": text,
        "usage": (usage["prompt_tokens"], usage["completion_tokens"]),
    }
