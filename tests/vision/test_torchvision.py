"""torchvision's operators, against torchvision. `.ci/run` says how to install it."""

import pytest
import torch
from exir.patch_cases import IN_TORCHVISION, assert_enough, assert_needed
from exir.support import Lambda
from oracle import TARGET_NAMES, check, exported
from standalone.running import HOST, VALGRIND, check_files, link
from torch.export import Dim

import rushlight
from rushlight.errors import ExecutionError
from rushlight.exir.unchecked_kernels import CheckingBounds
from rushlight.standalone import build

ops = pytest.importorskip("torchvision.ops")
detection = pytest.importorskip("torchvision.models.detection")

COUNT = {0: Dim("count", min=0, max=3000)}
PICTURES = {0: Dim("batch", min=1, max=3), 2: Dim("height", min=1, max=20)}


def detections(count, dtype=torch.float32):
    """On a coarse grid, so that scores tie, overlaps equal the threshold, and boxes are empty."""
    corners = torch.randint(-8, 24, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(-1, 9, (count, 2))], 1)
    return boxes.to(dtype), torch.randint(9, (count,)).to(dtype), torch.randint(4, (count,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_suppression(dtype):
    def function(boxes, scores, classes):
        plain = [ops.nms(boxes, scores, threshold) for threshold in (0.0, 0.2, 0.5)]
        return plain, ops.batched_nms(boxes, scores, classes, 1 / 3)

    also = [detections(count, dtype) for count in (0, 1, 2, 9, 1000, 1001, 3000)]
    # Beyond 1,000 boxes, `batched_nms` works in another way, which gives ties in no set order.
    for _, scores, _ in also[-2:]:
        scores.copy_(torch.randperm(len(scores)))
    boxes, scores, _ = odd = detections(60, dtype)
    scores[::7], boxes[3, 1], boxes[8, 2] = torch.nan, torch.nan, torch.inf
    options = {"dynamic": [COUNT] * 3, "also": [*also, odd], "targets": TARGET_NAMES}
    check(function, *detections(50, dtype), **options)


def test_suppression_takes_memory_in_proportion_to_the_boxes():
    many = {0: Dim("count", max=100_000)}
    program = exported(lambda b, s: ops.nms(b, s, 0.5), *detections(9)[:2], dynamic=[many] * 2)
    boxes, scores, _ = detections(20_000)
    model = rushlight.load(program, limits=rushlight.Limits(memory=20_000_000))
    assert torch.equal(model(boxes, scores), ops.nms(boxes, scores, 0.5))


def regions(count, batch=2, height=9, channels=66, dtype=torch.float32):
    """Some lie outside of the picture, some are inside out, and many end on half a pixel."""
    corners = torch.randint(-12, 40, (count, 2)) / 2
    ends = corners + torch.randint(-4, 50, (count, 2)) / 2
    boxes = torch.cat([torch.randint(batch, (count, 1)), corners, ends], 1)
    boxes[::2, 1:] += torch.rand(4)
    return torch.randn(batch, channels, height, 11).to(dtype), boxes.to(dtype)


POOLINGS = {
    "align": lambda x, r: ops.roi_align(x, r, (2, 3), 0.5),
    "aligned": lambda x, r: ops.roi_align(x, r, 3, 0.7, aligned=True),
    "align twice": lambda x, r: ops.roi_align(x, r, (1, 2), 1.0, 2, aligned=True),
    "pool": lambda x, r: torch.ops.torchvision.roi_pool(x, r, 0.5, 3, 2),
    "pool once": lambda x, r: ops.roi_pool(x, r, 1),
    "ps align": lambda x, r: [ops.ps_roi_align(x, r, (2, 3), 0.5, n) for n in (-1, 3)],
    "ps pool": lambda x, r: ops.ps_roi_pool(x, r, (3, 2), 0.5),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_regions(name):
    also = [regions(0), regions(1, 1, 1), regions(200, 3, 20)]
    check(POOLINGS[name], *regions(30), dynamic=(PICTURES, COUNT), also=also, targets=TARGET_NAMES)


def test_pooling_fixed_regions_of_many_channels_in_float64():
    def function(self, x):
        return [pooling(x, self.boxes) for pooling in POOLINGS.values()]

    x, boxes = regions(20, channels=384, dtype=torch.float64)
    check(Lambda(function, boxes=boxes), x)


def test_regions_that_are_vast_or_name_no_picture():
    x, boxes = regions(3)
    boxes[0, 1:] = torch.tensor([-700, -300, 900, 500])
    model = check(POOLINGS["align"], x, boxes)
    boxes[:, 1:] = torch.tensor([-1e12, -1e12, 1e12, 1e12])
    assert model(x, boxes).abs().max() < 1e-9
    for picture in (2, -1, torch.nan):
        boxes[1, 0] = picture
        with pytest.raises(ExecutionError, match="one of the 2 pictures"):
            model(x, boxes)
        with CheckingBounds(), pytest.raises(IndexError, match="names no picture"):
            POOLINGS["align"](x, boxes)


@pytest.mark.parametrize(
    ("groups", "offset_groups", "size", "options"),
    [
        (1, 1, (3, 3), {"padding": 1}),
        (2, 3, (3, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (2, 1)}),
        (12, 2, (1, 1), {"bias": False}),
    ],
)
def test_deformable_convolution(groups, offset_groups, size, options):
    def function(self, x):
        offsets, mask = (self.steer(x) * 4).split([2 * taps, taps], 1)
        return self.layer(x, offsets, mask.sigmoid()), self.layer(x, offsets.round())

    taps = offset_groups * size[0] * size[1]
    steer = torch.nn.Conv2d(12, 3 * taps, size, **options)
    module = Lambda(
        function, steer=steer, layer=ops.DeformConv2d(12, 24, size, groups=groups, **options)
    )
    dynamic = [[{0: Dim("batch", min=1, max=3), 2: Dim.DYNAMIC(min=6, max=12)}]]
    also = [(torch.randn(1, 12, 6, 8),), (torch.randn(3, 12, 12, 8),)]
    check(module, torch.randn(2, 12, 9, 8), dynamic=(tuple(dynamic[0]),), also=also, tolerance=1e-4)


def second_stage(x, boxes, scores, classes):
    """The count of boxes depends on data from the first line on."""
    chosen = scores > 4
    boxes, scores, classes = boxes[chosen], scores[chosen], classes[chosen]
    sized = ops.remove_small_boxes(ops.clip_boxes_to_image(boxes, (20, 20)), 1)
    kept = sized[ops.batched_nms(boxes[sized], scores[sized], classes[sized], 0.3)[:10]]
    x = ops.deform_conv2d(x, x[:, :2] * 2, x.new_ones(9, 9, 1, 1))
    return kept, ops.roi_align(x, [boxes[kept]], 2, 0.5), ops.roi_pool(x, [boxes[kept]], 2, 0.5)


def test_boxes_chosen_by_their_scores():
    x, (boxes, scores, classes) = torch.randn(1, 9, 10, 10), detections(80)
    check(second_stage, x, boxes, scores, classes, also=[(x, boxes, scores * 0, classes)])


def test_a_program_that_pytorch_exported():
    module, inputs = Lambda(lambda b, s: ops.nms(b, s, 0.3)), detections(40)[:2]
    program = rushlight.export(torch.export.export(module, inputs))
    assert torch.equal(rushlight.load(program.buffer)(*inputs), module(*inputs))


def test_a_library_gives_the_same_answers(tmp_path):
    inputs, path = (torch.randn(1, 9, 10, 10), *detections(80)), tmp_path / "boxes.pte"
    path.write_bytes(exported(second_stage, *inputs))
    build(path, HOST, tmp_path)
    link(tmp_path, HOST, "boxes_example.c", "boxes")
    check_files(tmp_path, [*VALGRIND, "./program"], path, [each.numpy() for each in inputs])


@pytest.mark.parametrize("least_score", [0.0, 0.99])
def test_a_whole_detector(least_score):
    """With the higher score, it has no proposals."""
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    detector = detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([(16, 32)], [(0.5, 1.0)]),
        rpn_score_thresh=least_score,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=torch.nn.Flatten(),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 4),
        min_size=48,
    )
    module = Lambda(lambda self, x: self.detector([x]), detector=detector)
    check(module, torch.rand(3, 48, 48), tolerance=1e-4)


def test_regions_from_several_scales():
    def function(self, fine, coarse, boxes):
        return self.pool({"fine": fine, "coarse": coarse}, [boxes], [(32, 32)])

    def inputs(count):
        corners = torch.rand(count, 2) * 10
        boxes = torch.cat([corners, corners + torch.rand(count, 2) * 22], 1)
        return torch.randn(1, 4, 16, 16), torch.randn(1, 4, 8, 8), boxes

    pool = ops.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=10, canonical_level=2)
    also = inputs(0), inputs(1), inputs(40)
    check(Lambda(function, pool=pool), *inputs(9), dynamic=((None, None, COUNT),), also=also)


@pytest.mark.parametrize("name", IN_TORCHVISION)
def test_a_case_goes_wrong_without_its_patch(name):
    assert_enough(name)
    assert_needed(name)
