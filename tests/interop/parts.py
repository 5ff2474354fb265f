"""Content parts. Generated media is new each time, so no cache can hide a fault."""

import base64
import io
import os
import wave
from pathlib import Path

from PIL import Image

MEDIA = Path(__file__).with_name("media")


def b64(data):
    return base64.b64encode(data).decode()


def picture(size=(96, 96), file_format="PNG"):
    blocks = Image.frombytes("RGB", (3, 3), os.urandom(27))
    file = io.BytesIO()
    blocks.resize(size, Image.Resampling.NEAREST).save(file, file_format)
    return file.getvalue()


def picture_url(size=(96, 96)):
    return f"data:image/png;base64,{b64(picture(size))}"


def frames_url(count=8):
    frames = (b64(picture((64, 64), "JPEG")) for _ in range(count))
    return "data:video/jpeg;base64," + ",".join(frames)


def image(url=None):
    return {"type": "image_url", "image_url": {"url": url or picture_url()}}


def video(url=None):
    return {"type": "video_url", "video_url": {"url": url or frames_url()}}


def photograph():
    return image(f"data:image/jpeg;base64,{b64((MEDIA / 'astronaut.jpg').read_bytes())}")


def mp4():
    return video(f"data:video/mp4;base64,{b64((MEDIA / 'clip.mp4').read_bytes())}")


def wav(seconds=0.5, samples=os.urandom):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(samples(2 * int(seconds * 16000)))
    return b64(file.getvalue())


def sound(seconds=0.5):
    return {"type": "input_audio", "input_audio": {"data": wav(seconds), "format": "wav"}}


def sound_url():
    return {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{wav()}"}}


def mp4_with_sound():
    return video(f"data:video/mp4;base64,{b64((MEDIA / 'clip-with-sound.mp4').read_bytes())}")
