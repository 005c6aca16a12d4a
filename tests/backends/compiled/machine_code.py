"""What a compiled Gluon kernel must not do, and the emulator cannot see."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

VOTE = "vote.sync.any.pred ANY"  # of `warp_any`


def loops(sass):
    """The instructions of each loop that lies within one partition of warps."""
    for partition in sass.split("USETMAXREG"):
        listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]*);", partition)
        places = {int(address, 16): place for place, (address, _) in enumerate(listing)}
        for end, (_, instruction) in enumerate(listing):
            if (branch := re.match(r"BRA.* 0x(\w+)", instruction)) and int(branch[1], 16) in places:
                yield [text for _, text in listing[places[int(branch[1], 16)] : end]]


def overwrites_held_operands(sass):
    """ptxas 12.8 can give the weights the registers of keys that a loop still needs. Only sums transpose their B.

    Sharing registers is sound if the keys are copied back into them before the next scores.
    """
    for body in loops(sass):
        spent = set()
        for instruction in body * 2:
            if product := re.match(r"HGMMA\S* R\d+, (R\d+), gdesc\[UR\d+\](\.tnspB)?", instruction):
                if product[2]:
                    spent.add(product[1])
                elif product[1] in spent:
                    return True
            elif written := re.match(r"\S+ (R\d+),", instruction):
                spent.discard(written[1])
    return False


def divergent_code(llir):
    """The basic blocks that a warp runs or not by its own vote."""
    blocks = {block.partition(":")[0]: block for block in re.split(r"\n(?=[\w.$-]+:\s)", llir)}
    targets = {label: re.findall(r"label %([\w.$-]+)", block) for label, block in blocks.items()}

    def reached(label, seen):
        if label not in seen:
            seen.add(label)
            for target in targets[label]:
                reached(target, seen)
        return seen

    for vote in (label for label, block in blocks.items() if VOTE in block):
        taken, skipped = (reached(target, {vote}) for target in targets[vote])
        yield from (blocks[label] for label in taken ^ skipped)


def synchronises_after_a_vote(llir):
    """That would hang, or mix up the warps' data. Address space 3 is shared memory."""
    code = "".join(divergent_code(llir))
    assert ("ex2" in code) == (VOTE in llir)
    return bool(re.search(r"barrier|bar\.sync|wgmma|addrspace\(3\)", code))


def stores_captures_too_early(ptx):
    """Says whether one warp may store the arguments of `warp_specialize` while another has yet to read shared memory.

    Triton 3.6 reuses a reduction's scratch for them, and adds no barrier between. Barrier 1 starts the partitions.
    """
    lines = [line.strip() for line in ptx.splitlines()]
    labels = {line.partition(":")[0]: place for place, line in enumerate(lines) if line.startswith("$L__BB")}
    paths, seen = [(0, False, False)], set()
    while paths:
        place, has_read, has_overwritten = path = paths.pop()
        if path in seen or (line := lines[place]) == "ret;":
            continue
        seen.add(path)
        if re.match(r"barrier\.sync\s+1;", line):
            if has_overwritten:
                return True
            continue
        if line.startswith("bar.sync"):
            has_read = has_overwritten = False
        has_overwritten |= has_read and "st.shared" in line
        has_read |= "ld.shared" in line
        if branch := re.search(r"bra\S*\s+(\$L__BB\w+);", line):
            paths.append((labels[branch[1]], has_read, has_overwritten))
        if not branch or line.startswith("@"):
            paths.append((place + 1, has_read, has_overwritten))
    return False


def ptxas_report(binary):
    assert not synchronises_after_a_vote(binary.asm["llir"])
    assert not stores_captures_too_early(binary.asm["ptx"])
    with tempfile.TemporaryDirectory() as folder:
        (ptx := Path(folder, "kernel.ptx")).write_text(binary.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", ptx, "-o", Path(folder, "kernel.cubin")]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        if binary.name == "hopper_backward":
            command = [triton.knobs.nvidia.cuobjdump.path, "-sass", Path(folder, "kernel.cubin")]
            sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            assert any("HGMMA" in instruction for body in loops(sass) for instruction in body)
            assert not overwrites_held_operands(sass)
    return {"spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]), "serialised": "serialized" in log}


def stack_bytes(binary):
    """What a thread keeps in local memory, which is what it has spilled."""
    assert not synchronises_after_a_vote(binary.asm["llir"])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.kernel)
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
