"""With `decode=True`, an unchanged dataset gives what it gives under torch."""

import copy
import io
import pickle
import random
import threading

import image_files as files
import numpy as np
import pytest
import torch
from image_files import Files, assert_like, epoch, recipe
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from PIL.JpegImagePlugin import JpegImageFile as Jpeg
from torch.utils import data
from torch.utils.dlpack import to_dlpack
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

from headrace import DataLoader, ImageDecoder
from headrace._images import resizing
from headrace._images.codecs.windows import WindowDecoder
from headrace._images.run.cpu import Renderer
from support import assert_same, needs_cuda, run_python

pytestmark = [files.dali_must_work, pytest.mark.filterwarnings("ignore:decode found nothing")]
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
JPEGS = files.jpegs(6)


@pytest.fixture
def paths(tmp_path):
    return sorted(files.write_folder(tmp_path, JPEGS).rglob("*.JPEG"))


@pytest.fixture
def decodes(monkeypatch):
    """How many files each call of DALI was given."""
    counts, decode = [], WindowDecoder._with_dali

    def counted(self, files, windows, warn):
        counts.append(len(files))
        return decode(self, files, windows, warn)

    monkeypatch.setattr(WindowDecoder, "_with_dali", counted)
    return counts


def compare(dataset, device=None, **options):
    theirs = epoch(data.DataLoader(dataset, 3, **options))
    loader = DataLoader(dataset, 3, decode=True, device=device, **options)
    assert_like(epoch(loader), theirs)
    return loader


def from_open_file(path):
    with open(path, "rb") as file:
        image = Image.open(file)
        image.load()
    return image


def in_a_block(path):
    with Image.open(path) as image:
        return image.convert("RGB")


class Preset:
    def __init__(self):
        self.transforms = recipe(version=v2)

    def __call__(self, image):
        return self.transforms(image)


@pytest.mark.parametrize(
    "opened",
    [
        files.open_rgb,
        Image.open,
        from_open_file,
        in_a_block,
        lambda path: files.open_rgb(path.read_bytes()),
        lambda path: ImageOps.exif_transpose(Image.open(path)),
    ],
)
@pytest.mark.parametrize("transform", [recipe(), Preset(), lambda image: recipe()(image)])
def test_a_hand_written_dataset_is_decoded_by_batch(paths, decodes, opened, transform):
    loader = compare(Files(paths, lambda path: transform(opened(path))))
    assert decodes == [3, 3]
    assert "decode: worker, with DALI (6 images)\n" in loader.explain()


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 30, 30), "red")
    return image


def pasted_after_a_copy(image):
    before = image.copy()
    image.paste((9, 9, 9), (0, 0, 20, 20))
    return Image.blend(before, image, 0.5)


def thumbnail(image):
    image.thumbnail((30, 30))
    return image


def with_a_palette(image):
    grey = image.convert("L")
    grey.putpalette([255 - level // 3 for level in range(768)])
    return grey.convert("RGB")


def set_a_pixel(image):
    pixels = image.load()
    pixels[20, 20] = pixels[0, 0]
    return image


def drafted(image):
    image.draft("RGB", (24, 20))
    return image


def enhanced_twice(image):
    contrast = ImageEnhance.Contrast(image)
    first = contrast.enhance(0.5)
    image.getpixel((0, 0))
    return Image.blend(first, contrast.enhance(2), 0.5)


def saved(image):
    return files.open_rgb(files.encode(image, "PNG"))


LOOKS = [
    drawn_on,
    pasted_after_a_copy,
    thumbnail,
    with_a_palette,
    set_a_pixel,
    drafted,
    enhanced_twice,
    saved,
    copy.deepcopy,
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: Image.fromarray(np.array(image)[::-1]),
    lambda image: Image.merge("RGB", image.split()[::-1]),
    lambda image: image.crop((-5, -5, 30, 30)),
    lambda image: image.convert("HSV").convert("RGB"),
    lambda image: image.rotate(20, expand=True),
    lambda image: image if image.copy() == image.copy() else None,
]


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("before", [Image.open, lambda path: ImageOps.mirror(Image.open(path))])
def test_a_dataset_may_look_at_its_image(paths, look, before):
    compare(Files(paths, lambda path: recipe()(look(before(path)))))


@pytest.mark.parametrize("first", [drafted, thumbnail])
def test_a_step_gets_a_file_that_has_not_been_read(paths, first):
    compare(
        Files(
            paths, v1.Compose([Image.open, v1.Compose([first, v1.CenterCrop(16), v1.ToTensor()])])
        )
    )


def normalized_in_place(tensor):
    v1.Normalize([0.5], [0.5], inplace=True)(tensor)
    v2.RandomErasing(1, inplace=True)(tensor)
    return tensor


def tagged(tensor):
    tensor.tag = 3
    return tensor.clone(), tensor.tag


def changed_in_place(tensor):
    tensor[0] = 0
    tensor[:, 2:9, 3:5] = torch.tensor(0.5)
    return tensor.add_(1)


def seen_through_a_view(tensor):
    tensor[1].zero_()
    return tensor


USES = [
    normalized_in_place,
    tagged,
    changed_in_place,
    seen_through_a_view,
    lambda tensor: 1 - tensor,
    lambda tensor: tensor.shape,
    lambda tensor: torch.stack([tensor, tensor.flip(-1)]),
    lambda tensor: torch.as_tensor(np.asarray(tensor)),
    lambda tensor: torch.tensor(tensor.tolist()),
    lambda tensor: pickle.loads(pickle.dumps(tensor)),
    lambda tensor: torch.nn.Parameter(tensor).detach(),
    lambda tensor: {"same": tensor, "twice": [tensor]},
    lambda tensor: v2.Resize(8)({"image": tensor}),
    copy.deepcopy,
    v1.Resize(8),
    v2.functional.horizontal_flip,
    v2.Compose([v2.ToPILImage(), v2.Grayscale(3), v2.ToImage(), v2.ToDtype(torch.float32, True)]),
]


@devices
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "ending", [[v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, True)]]
)
def test_a_dataset_may_compute_on_the_result(paths, device, use, ending):
    transform = v1.Compose([files.open_rgb, v1.RandomCrop(24), *ending])
    compare(Files(paths, lambda path: use(transform(path))), device)


@pytest.mark.parametrize("options", [{}, {"item_concurrency": 2}], ids=str)
@pytest.mark.parametrize("ending", [v1.ToTensor(), v1.PILToTensor(), v2.ToImage()])
def test_compiled_code_gets_the_tensors_own_memory(paths, ending, options):
    def through_dlpack(image):
        tensor = v1.CenterCrop(9)(ending(image))
        shared = torch.from_dlpack(to_dlpack(tensor))
        shared[0] = 1
        return tensor, shared, shared.stride()

    dataset = files.with_pillow(paths, through_dlpack)
    assert_same(
        list(DataLoader(dataset, 3, decode=True, **options)), list(data.DataLoader(dataset, 3))
    )


@needs_cuda
@pytest.mark.parametrize("lanes", [1, 2])
def test_a_collate_fn_gets_all_images_on_one_device_though_some_were_looked_at(paths, lanes):
    def load(path):
        image = v1.ToTensor()(v1.CenterCrop(24)(files.open_rgb(path)))
        return -image if path in paths[::2] else image

    dataset, options = Files(paths, load), {"collate_fn": lambda each: data.default_collate(each)}
    loader = DataLoader(dataset, 3, decode=True, device="cuda", item_concurrency=lanes, **options)
    assert_like(list(loader), list(data.DataLoader(dataset, 3, **options)))


@pytest.mark.parametrize("all_at_once", [False, True])
def test_a_file_that_is_cut_into_tiles_is_decoded_once(monkeypatch, decodes, all_at_once):
    def tiles(file):
        image = files.open_rgb(file)
        crops = (image.crop((n, n, n + 16, n + 16)) for n in range(9))
        return np.stack([np.asarray(crop) for crop in (list(crops) if all_at_once else crops)])

    theirs, loads, load_end = list(data.DataLoader(Files(JPEGS[:1], tiles))), [], Jpeg.load_end
    monkeypatch.setattr(Jpeg, "load_end", lambda image: loads.append(1) or load_end(image))
    assert_same(list(DataLoader(Files(JPEGS[:1], tiles), decode=True)), theirs)
    assert (len(loads), decodes) == (1, [])


def test_a_batch_stops_deferring_for_a_dataset_that_looks_at_every_image():
    def look(file):
        image = files.open_rgb(file)
        return type(image) is Image.Image, np.array(image).mean()

    (((is_plain, _), _),) = DataLoader(Files(JPEGS, look), 6, decode=True)
    assert is_plain.tolist() == [False, False, True, True, True, True]


@pytest.mark.parametrize(
    "finish", [torch.stack, list, lambda crops: [each.sum() for each in crops]]
)
def test_ten_crops_do_not_resize_their_image_ten_times(monkeypatch, finish):
    resizes, interpolate = [], resizing.interpolate
    monkeypatch.setattr(
        resizing, "interpolate", lambda *a, **k: resizes.append(1) or interpolate(*a, **k)
    )
    crops = v1.Compose([v1.Resize((100, 120)), v1.TenCrop(24)])
    dataset = files.with_pillow(
        JPEGS[:1], lambda image: finish([*map(v1.ToTensor(), crops(image))])
    )
    assert len(list(DataLoader(dataset, decode=True))) == len(resizes) == 1


def test_large_files_are_decoded_a_few_at_a_time(decodes):
    large = [files.encode(Image.new("RGB", (1024, 1024), (n, 0, 0))) for n in range(5)]
    list(DataLoader(large, 5, decode=ImageDecoder(v1.Resize(8), threads=1)))
    assert decodes == [2, 2, 1]


def test_two_threads_may_use_one_kept_image_at_once(monkeypatch):
    kept, meeting, cut = {}, threading.Barrier(2, timeout=30), Renderer.cut

    def together(self, cuts, *others, **named):
        if cuts and threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return cut(self, cuts, *others, **named)

    def load(file):
        image = kept.setdefault("image", v1.Resize(9)(files.open_rgb(file)))
        tensor = kept.setdefault("tensor", v1.ToTensor()(image))
        return np.array(image), tensor.square()

    theirs = list(data.DataLoader(Files(JPEGS[:1] * 2, load), 2))
    kept.clear()
    monkeypatch.setattr(Renderer, "cut", together)
    assert_like(
        list(DataLoader(Files(JPEGS[:1] * 2, load), 2, decode=True, item_concurrency=2)), theirs
    )


def test_explain_says_who_looked(paths):
    def brightest(path):
        return recipe()(files.open_rgb(path)).amax()

    text = DataLoader(Files(paths, brightest), 3, decode=True).explain()
    assert "early, because brightest (test_any_dataset.py:" in text


@pytest.mark.parametrize("workers", [0, 1])
def test_explain_before_the_first_batch_changes_no_draw(paths, workers):
    dataset = files.with_pillow(paths, recipe())
    loader = DataLoader(dataset, 3, shuffle=True, num_workers=workers, decode=True)
    torch.manual_seed(0)
    assert "resize: worker" in loader.explain()
    assert_like(list(loader), epoch(data.DataLoader(dataset, 3, True, num_workers=workers)))


@pytest.mark.parametrize(
    "keep", [recipe(), v1.Resize(9), lambda image: image], ids=["tensors", "thumbnails", "files"]
)
def test_a_dataset_may_keep_what_it_has_made(paths, decodes, monkeypatch, keep):
    kept = {}

    def load(path):
        if path not in kept:
            kept[path] = keep(files.open_rgb(path))
        return kept[path] if isinstance(kept[path], torch.Tensor) else recipe()(kept[path])

    theirs = epoch(data.DataLoader(Files(paths, load), 3))
    expected, _ = list(kept.values()), kept.clear()
    loader = DataLoader(Files(paths, load), 3, decode=True)
    assert_like(epoch(loader), theirs)
    monkeypatch.setattr(Jpeg, "load_end", None)
    decodes.clear()
    list(loader)
    assert decodes == []
    assert_like(list(kept.values()), expected)


@pytest.mark.parametrize("bad", [JPEGS[0][:-99], files.bad_past_its_header(), b"text"])
def test_a_dataset_may_catch_a_bad_files_error(bad):
    def load(file):
        try:
            image = files.open_rgb(file)
        except OSError:
            image = Image.new("RGB", (30, 30))
        return recipe()(image)

    compare(Files([JPEGS[0], bad, JPEGS[1]], load))


@pytest.mark.parametrize("mode", ["L", "P", "1", "RGBA", "I;16", "F", "CMYK"])
def test_an_image_keeps_its_mode(mode):
    image = files.blobs(30, 30).convert("L").convert(mode)
    file = files.encode(image, "JPEG" if mode in ("L", "CMYK") else "TIFF")
    transform = v1.Compose([io.BytesIO, Image.open, v1.RandomCrop(9), v1.PILToTensor()])
    dataset = Files([file] * 3, transform)
    assert_same(epoch(DataLoader(dataset, 3, decode=True)), epoch(data.DataLoader(dataset, 3)))


def test_pil_images_reach_a_collate_fn_as_plain_images(paths):
    dataset = files.with_pillow(paths, v1.RandomCrop(9))
    ours = epoch(DataLoader(dataset, 3, collate_fn=list, decode=True))
    assert_same(ours, epoch(data.DataLoader(dataset, 3, collate_fn=list)))


def test_a_dataset_that_collates_its_own_batches(paths):
    class Batched(Files):
        def __getitems__(self, indices):
            return {"images": [self[index][0] for index in indices]}

    compare(Batched(paths, v1.Compose([files.open_rgb, recipe()])), collate_fn=dict)


@pytest.mark.parametrize("decoder", [False, True])
def test_views_share_one_decode(decodes, decoder):
    views = [recipe(24), *[recipe(8)] * 5]

    def together(file):
        image = files.open_rgb(file)
        return [view(image) for view in views]

    def one_by_one(file):
        return [ImageDecoder(view)(file) for view in views]

    compare(Files(JPEGS, one_by_one if decoder else together))
    assert decodes == [3, 3]


def test_outside_a_sample_pillow_and_torchvision_are_as_they_were(paths):
    def kinds():
        image = Image.open(paths[0])
        return type(image), type(image.convert("L")), type(recipe()(image))

    seen = []

    def load(path):
        thread = threading.Thread(target=lambda: seen.append(kinds()))
        thread.start()
        thread.join()
        return recipe()(files.open_rgb(path if path != paths[4] else b"text"))

    batches = iter(DataLoader(Files(paths, load), 3, decode=True))
    next(batches)
    seen.append(kinds())
    with pytest.raises(OSError):
        next(batches)
    seen.append(kinds())
    list(DataLoader(Files(paths, lambda path: seen.append(kinds()) or 0)))
    assert {tuple(map(id, each)) for each in seen} == {
        (id(Jpeg), id(Image.Image), id(torch.Tensor))
    }
    for function in (
        ImageOps.equalize,
        functional.to_tensor,
        ImageFolder(paths[0].parents[1]).loader,
    ):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_hooked_transforms_can_still_be_scripted_and_compiled():
    DataLoader(JPEGS, decode=True)
    steps = torch.nn.Sequential(v1.CenterCrop([4]), v1.Normalize([0.5], [0.5]))
    image = torch.rand(3, 8, 8)
    assert_same(torch.jit.script(steps)(image), steps(image))
    compiled = torch.compile(lambda x: v1.RandomErasing(0)(steps[0](x)), backend="eager")
    assert_same(compiled(image), steps[0](image))


COMPILED_FIRST = """
import torch, headrace
from torchvision.transforms import functional, v2

def model(x):
    return v2.functional.normalize(functional.resize(x, [4, 4]), [0.5], [0.5])

for _ in range(2):
    torch.compile(model, fullgraph=True, backend="eager")(torch.rand(1, 8, 8))
    headrace.DataLoader([0], decode=True)
"""


def test_a_model_that_was_compiled_before_the_hooks_stays_one_graph(tmp_path):
    (script := tmp_path / "script.py").write_text(COMPILED_FIRST)
    assert run_python(script).returncode == 0


def test_a_dataset_may_compile_its_transform():
    steps = v2.Compose([v2.Resize((8, 8)), v2.ToDtype(torch.float32, scale=True)])
    compiled = torch.compile(steps, backend="eager")
    dataset = Files(JPEGS[:2], lambda file: compiled(v2.functional.to_image(files.open_rgb(file))))
    assert_like(epoch(DataLoader(dataset, 2, decode=True)), epoch(data.DataLoader(dataset, 2)))


def test_a_look_under_inference_mode_leaves_an_ordinary_tensor():
    def load(file):
        image = recipe()(files.open_rgb(file))
        with torch.inference_mode():
            image.mean()
        return image.mul_(0.5)

    dataset = Files(JPEGS, load)
    assert_like(epoch(DataLoader(dataset, 3, decode=True)), epoch(data.DataLoader(dataset, 3)))


def test_the_stage_keeps_a_list_of_indices_as_it_was():
    def collate(samples):
        images, order = data.default_collate(samples)[0], list(range(len(samples)))
        first = images[order]
        random.Random(0).shuffle(order)
        return [first, images[order]]

    ours = DataLoader(
        Files(JPEGS), 6, collate_fn=collate, decode=ImageDecoder(recipe(), backend="dali")
    )
    theirs = data.DataLoader(files.with_pillow(JPEGS, recipe()), 6, collate_fn=collate)
    assert_like(epoch(ours), epoch(theirs))


@pytest.mark.parametrize("step", [ImageOps.autocontrast, ImageOps.equalize])
def test_a_dark_image_that_is_stretched_stays_close_in_the_stage(step):
    dark = [files.encode(files.open_rgb(file).point(lambda level: level // 16)) for file in JPEGS]
    steps = v1.Compose([v1.Resize((40, 40)), step, v1.ToTensor()])
    ours = DataLoader(Files(dark), 6, decode=ImageDecoder(steps, backend="dali"))
    assert_like(epoch(ours), epoch(data.DataLoader(files.with_pillow(dark, steps), 6)), 2.5)
