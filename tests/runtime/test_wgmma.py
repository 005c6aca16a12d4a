import pytest

from gemsattn.runtime.wgmma import mixes_layouts

WIDE, NARROW = 0x4000_0040 << 32, (0x8000_0020 << 32) - 2**64  # swizzled by 128 and by 64 bytes, as PTX prints them
PRODUCT = "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {{%r1,%r2}}, {{%r3,%r4}}, {}, %p1, 1, 1, 1;"


def ptx(second_address, second_constant, multiplied="%rd4"):
    sums = f"\tor.b64 \t%rd3, %rd1, {WIDE};\n\tadd.s64 \t%rd4, {second_address}, {second_constant};\n"
    return sums + "\n".join(map(PRODUCT.format, ("%rd3", multiplied)))


def test_two_layouts_at_one_address():
    assert mixes_layouts(ptx("%rd1", NARROW + 64))


@pytest.mark.parametrize(
    "harmless",
    [ptx("%rd2", NARROW + 64), ptx("%rd1", WIDE + 2), ptx("%rd1", WIDE + (0x200 << 16)), ptx("%rd1", 8, "%rd40")],
    ids=["two addresses", "a further step", "another leading offset", "no descriptor"],
)
def test_what_keeps_wgmma(harmless):
    assert not mixes_layouts(harmless)
