import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from geolip.data.preprocessing import Normalize, Preprocessing

RGB, GREY = Preprocessing((16, 16, 3)), Preprocessing((16, 16, 1))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def smooth(width, height):
    return Image.fromarray(noise(6, 8, 3)).resize((width, height))


def twins(kind):
    "An awkward image, the format and options to save it with, and the RGB picture that it shows."
    colour, grey = Image.fromarray(noise(30, 40, 3)), Image.fromarray(noise(30, 40))
    wide = np.asarray(grey).astype(np.uint16) * 257
    palette = colour.quantize(16)
    hole = np.asarray(palette) == 3
    on_white = Image.fromarray(np.where(hole[..., None], np.uint8(255), palette.convert("RGB")))
    cut_out = Image.fromarray(np.dstack([palette.convert("RGB"), np.uint8(255) * ~hole]))
    return {
        "grey": (grey, "PNG", {}, grey),
        "one bit": (grey.convert("1"), "PNG", {}, grey.convert("1")),
        "palette": (palette, "GIF", {}, palette),
        "transparent palette": (palette, "PNG", {"transparency": 3}, on_white),
        "opaque alpha": (colour.convert("RGBA"), "PNG", {}, colour),
        "grey alpha": (grey.convert("LA"), "PNG", {}, grey),
        "cut out": (cut_out, "PNG", {}, on_white),
        "cmyk": (colour.convert("CMYK"), "TIFF", {}, colour),
        "16 bits": (Image.fromarray(wide), "PNG", {}, grey),
        "16 bits, big-endian": (Image.fromarray(wide.astype(">u2")), "TIFF", {}, grey),
        "16 bits, pgm": (Image.fromarray(wide), "PPM", {}, grey),
        "8 bits in 16": (Image.fromarray(wide // 257), "PNG", {}, grey),
        "float": (Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF", {}, grey),
        "webp": (colour, "WEBP", {"lossless": True}, colour),
    }[kind]


KINDS = ["grey", "one bit", "palette", "transparent palette", "opaque alpha", "grey alpha", "cut out", "cmyk"]
KINDS += ["16 bits", "16 bits, big-endian", "16 bits, pgm", "8 bits in 16", "float", "webp"]


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_file_with_a_wrong_extension_equals_its_clean_twin(kind, tmp_path):
    image, form, options, clean = twins(kind)
    image.save(tmp_path / "a.JPG", form, **options)
    for to in RGB, GREY, Preprocessing((30, 40, 3)):
        np.testing.assert_array_equal(to.read(tmp_path / "a.JPG"), to.read(clean.convert("RGB")))


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation(orientation, form, tmp_path):
    up = noise(12, 20, 3)
    turned = up.swapaxes(0, 1)
    stored = [up[:, ::-1], up[::-1, ::-1], up[::-1], turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored[orientation - 2]).save(tmp_path / "a", form, exif=exif)
    to = Preprocessing(up.shape)
    np.testing.assert_array_equal(to.read(tmp_path / "a"), up)
    with open(tmp_path / "a", "rb") as file:
        np.testing.assert_array_equal(to.read(Image.open(file)), up)


@pytest.mark.parametrize("size", [(1400, 1000), (1402, 1002), (1403, 1001)])
def test_large_jpeg_is_close_to_its_full_decoding(size, tmp_path):
    smooth(*size).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.abs(RGB.read(tmp_path / "a.jpg").astype(int) - RGB.read(image)).mean() < 0.5


@pytest.mark.parametrize("size", [(64, 48), (37, 91), (20, 20)])
def test_crop_is_resize_then_centre_crop(size):
    image, to = smooth(*size), Preprocessing((28, 28, 3), crop=0.875, interpolation="bilinear")
    width, height = (int(32 * side / min(size)) for side in size)
    top, left = round((height - 28) / 2), round((width - 28) / 2)
    expected = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[top : top + 28, left : left + 28]
    np.testing.assert_allclose(to.read(image), expected, atol=1)


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (2, 3000)])
def test_any_aspect(size):
    assert (RGB.read(Image.new("RGB", size, (9, 80, 200))) == (9, 80, 200)).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_pixel_limit_is_read_from_the_header(side, tmp_path, monkeypatch):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    png = bytearray((tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(ValueError, match="limit of 160,000,000 pixels"):
        RGB.read(tmp_path / "a.png")


SCALES = {
    "uint8": lambda x: x,
    "int64": lambda x: x.astype(np.int64),
    "uint16": lambda x: x.astype(np.uint16) * 257,
    "uint16 to 255": lambda x: x.astype(np.uint16),
    "to 1": lambda x: x / 255,
    "float16": lambda x: (x / 255).astype(np.float16),
    "to 255": lambda x: x.astype(np.float32),
    "tensor": lambda x: torch.from_numpy(x).permute(0, 3, 1, 2) / 255,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_array_equals_its_png(scale, channels, tmp_path):
    x = noise(2, 20, 27, channels)
    Image.fromarray(x[1].squeeze()).save(tmp_path / "a.png")
    for to in RGB, GREY, Preprocessing(x.shape[1:]), Preprocessing((9, 9, 4), crop=0.9):
        np.testing.assert_array_equal(to.conform(SCALES[scale](x))[1], to.read(tmp_path / "a.png"))


def test_scale_is_decided_for_the_whole_batch():
    x = np.stack([np.ones((16, 16)), np.full((16, 16), 200.0)])
    assert GREY.conform(x)[:, 0, 0, 0].tolist() == [1, 200]
    assert GREY.conform(x > 100)[:, 0, 0, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (noise(2, 16, 16) / 127.5 - 1, "another scale"),
        (noise(2, 16, 16) / 100, "another scale"),
        (noise(2, 16, 16) * 4.0, "another scale"),
        (np.full((2, 16, 16), np.nan), "NaN"),
        (noise(2, 256), "takes images"),
        (noise(2, 16, 16, 7), "channel"),
        (noise(0, 16, 16), "not empty"),
        (np.array([["a"]]), "real numbers"),
    ],
)
def test_bad_arrays(x, message):
    with pytest.raises(ValueError, match=message):
        GREY.conform(x)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (8, 8)},
        {"mean": (0, 0)},
        {"std": (-1,)},
        {"crop": 0},
        {"interpolation": "Cubic"},
        {"dtype": "int8"},
        {"pixel_range": (2, 1)},
        {"pixel_range": ()},
        {"white": 7},
    ],
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Preprocessing(**{"shape": (8, 8, 3)} | options)


def test_json_round_trip():
    for to in Preprocessing((8, 9, 3), (0.1, 0.2, 1 / 3), (0.5,), 0.95, pixel_range=(0, 9)), Preprocessing((2,)):
        back = Preprocessing(**json.loads(json.dumps(asdict(to), allow_nan=False)))
        assert back == to and hash(back) == hash(to)


def test_normalize_images():
    mean, std, x = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1]), torch.from_numpy(noise(5, 8, 9, 3))
    module = Normalize(Preprocessing((8, 9, 3), mean.tolist(), std.tolist())).half()
    z = module(x)
    torch.testing.assert_close(z, ((x / 255 - mean) / std).permute(0, 3, 1, 2))
    assert z.is_contiguous(memory_format=torch.channels_last)
    exported = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(exported.module()(x[:3]), z[:3])


def test_normalize_rows_keeps_float64_and_tames_idle_columns():
    to = Preprocessing((3,), (1e6 + 0.01, 5, 0), (1e-3, 0, 1e-9), dtype="float64")
    z = Normalize(to).float()(torch.tensor([[1e6 + 0.012, 1e9, 1]], dtype=torch.float64))
    torch.testing.assert_close(z, torch.tensor([[2.0, 0, 32]]))


def test_normalize_survives_a_deviation_too_small_to_invert():
    assert Normalize(Preprocessing((1,), std=(1e-44,)))(torch.zeros(1, 1)).item() == 0


def test_fields_of_format_version_1():
    saved = {"shape": [8, 8, 1], "mean": [0.5], "std": [0.2], "crop": 0.9, "interpolation": "bilinear"}
    saved |= {"dtype": "uint8", "white": 1, "limits": [0.0, 255.0], "spread": 200.0}
    to = Preprocessing(**saved)
    assert to == Preprocessing((8, 8, 1), (0.5,), (0.2,), 0.9, "bilinear", pixel_range=(0, 1), legacy=True)
    assert to == Preprocessing(**json.loads(json.dumps(asdict(to))))
    assert Preprocessing(**saved | {"dtype": "float32", "limits": [-2, 3]}).pixel_range == (-2, 3)
    every = np.arange(2**16, dtype=np.uint16).reshape(-1, 8, 8, 1)
    for white in 255, 65535:
        to = Preprocessing(**saved | {"white": white, "crop": 1.0})
        np.testing.assert_array_equal(to.conform(every), every >> 8)


@pytest.mark.parametrize("size", [(160, 90), (31, 200), (2001, 1500)])
def test_plain_pillow_gives_the_same_whole_frame(size, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(60, 80, 3)).resize(size).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft(None, (320, 320))
        expected = ImageOps.exif_transpose(image).convert("RGB").resize((40, 24), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(Preprocessing((24, 40, 3)).read(tmp_path / "a.jpg"), expected)


def test_a_mistyped_exif_tag_does_not_lose_the_photo(tmp_path):
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")  # resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(noise(16, 16, 3))).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(RGB.read(tmp_path / "a.png"), noise(16, 16, 3))


def test_heic(tmp_path):
    smooth(64, 48).save(tmp_path / "a.HEIC", quality=95)
    assert np.abs(RGB.read(tmp_path / "a.HEIC").astype(int) - RGB.read(smooth(64, 48))).mean() < 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_phone_photo_of_108_megapixels(tmp_path):
    Image.new("L", (12_000, 9_000), 77).save(tmp_path / "a.jpg")
    assert (GREY.read(tmp_path / "a.jpg") == 77).all()


@pytest.mark.parametrize("form", ["png", "tif", "deflated tif"])
def test_colour_files_of_16_bits_keep_their_low_bytes(form, tmp_path):
    x = np.random.default_rng(0).integers(0, 4096, (5, 7, 3), np.uint16)
    if form == "png":
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in x))
        parts = b"IHDR" + struct.pack(">II5B", 7, 5, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
        data = b"\x89PNG\r\n\x1a\n"
        data += b"".join(
            struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
        )
    else:
        strip = x.astype("<u2").tobytes() if form == "tif" else zlib.compress(x.astype("<u2").tobytes())
        tags = {
            256: 7,
            257: 5,
            258: 16,
            259: 1 if form == "tif" else 8,
            262: 2,
            273: 122,
            277: 3,
            278: 5,
            279: len(strip),
        }
        entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        data = b"II*\0" + struct.pack("<IH", 8, 9) + entries + bytes(4) + strip
    (tmp_path / "a").write_bytes(data)
    to = Preprocessing(x.shape, dtype="float32", pixel_range=(0, 4095))
    np.testing.assert_array_equal(to.read(tmp_path / "a"), x)
    np.testing.assert_array_equal(Preprocessing(x.shape, crop=1.0, white=255).read(tmp_path / "a"), x >> 8)
    with pytest.raises(ValueError, match="another scale"):
        RGB.read(tmp_path / "a")
