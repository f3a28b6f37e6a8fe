"""Small pictures, and tiny vision encoders to look at them."""

import io
import json

from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 220), "black": (20, 20, 20)}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def patch(colour, draw):
    """A rectangle of the colour, of any size and anywhere on a pale ground."""
    image = Image.new("RGB", (24, 20), tuple(draw.randint(200, 255) for _ in range(3)))
    left, top = draw.randint(0, 8), draw.randint(0, 6)
    image.paste(COLOURS[colour], (left, top, left + draw.randint(11, 16), top + draw.randint(10, 14)))
    return image


def tiny_encoder(folder, kind="siglip"):
    """With random weights, saved as the published models are. An image of 16 by 16 pixels takes four tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    vision = _SIZES | {"image_size": 16, "patch_size": 8}
    if kind in ("siglip", "clip"):
        text = _SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(kind, vision_config=vision, text_config=text)
    else:
        config = transformers.AutoConfig.for_model(kind, **vision)
    maker = transformers.AutoModelForImageClassification if kind == "vit" else transformers.AutoModel
    maker.from_config(config).save_pretrained(folder)
    scaling = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.23, 0.25, 0.27]}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return folder
