# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""The loops that numpy can't vectorise, compiled by numba. They work on raw addresses.

They share one file because numba's cache misses a change to a helper in another. Counters that
another process moves are read with atomic loads: numba drops a plain second read.

A *table* has one row of addresses for each shard, all zero for a shard on another machine. A row's
*id* is `serial << shift | shard`, and -1 stands for no row. A row's *link* is one word: the bits
ENDS and TERMINATES; then the distance to its env's next row, or 0; then how many links in a row,
within one episode, have that same distance, so that a walk can jump over them. Its *backward*
word is twice the distance to its env's previous row, or 0, plus 1 if that row ended an episode.

The priority tree has eight children a node, one cache line. A node is always recomputed from its
children, never adjusted, so sums can't drift. In the tree of minima, 0 stands for none.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Columns of a table. SUMS and MINIMA start the addresses of the tree's levels, leaves first.
META, CAPACITY, LINKS, BACKWARD, DATA, DEPTH, SUMS = range(7)
MAX_DEPTH = 14
MINIMA = SUMS + MAX_DEPTH
COLUMNS = MINIMA + MAX_DEPTH
# Byte offsets of the counters from META.
TAIL, HEAD, VERSION = 0, 8, 40
TOKEN_BITS = 31  # Of a claim on a queue's row. The others say when it expires.
# A queue's words: no row from REACH on was ever claimed or dropped; the rows dropped as stale, and
# as parts of no whole episode; the first row of the oldest unfinished episode that a claim passed.
REACH, STALE, DROPPED, UNFINISHED = range(4)
# A queue's mark on a row: these two bits, and then who may write the next row of its episode.
FIRST_STEP, NO_EPISODES, MARK_BITS = 1, 2, 2
# Parts of a link. The flags are schema.py's, repeated here for numba's cache.
ENDS, TERMINATES, GAP = 1, 2, 4
MISSING, UNLINKED = 1, 2  # Why a walk around a row stopped early.
RUN_SHIFT = 42
DISTANCE, _LONGEST_RUN = (1 << RUN_SHIFT - 2) - 1, (1 << 62 - RUN_SHIFT) - 1
# Columns of a gather plan: one row for each run of bytes that a sampled row needs.
SOURCE, SOURCE_STRIDE, NBYTES, OUTPUT, TARGET, TARGET_STRIDE, REFS, REFS_STRIDE = range(8)
# Columns of a scatter plan: one row for each leaf. The first five are the leaf's `place`.
BASE, OUTER_PIECE, INNER_PIECE, OUTER, INNER, TO, TO_STRIDE, LENGTH = range(8)
# A heap's pages, and its refs: `place in words << LENGTH_BITS | length in bytes`.
PAGE, LENGTH_BITS = 1 << 16, 28
# The mass of priority zero: drawn only when all rows have it, and left out of the minimum.
TINY = 1e-200
LIGHTEST, HEAVIEST = 1e-150, 1e150  # Of other masses, so that no sum or ratio overflows.

_ABOVE_TINY = int(np.float64(TINY).view(np.int64)) + 1
_BLOCK = 64  # Rows that are scattered at a time.
_GATHERED = 16  # Rows that are gathered at a time, while as many more come from memory.
_LONG = 2048  # Bytes from which a run gets a copy that is made for long ones.
_AHEAD = 512  # Bytes that such a copy prefetches. The processor's own guesses stop at each page.
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _pointer(builder, address, kind=_I8):
    return builder.inttoptr(address, kind.as_pointer())


def _accessors(kind):
    """Plain load and store of one numba type at an address."""

    @intrinsic
    def load(typing, address):
        def generate(context, builder, signature, args):
            return builder.load(_pointer(builder, args[0], context.get_value_type(kind)))

        return kind(types.int64), generate

    @intrinsic
    def store(typing, address, value):
        def generate(context, builder, signature, args):
            builder.store(args[1], _pointer(builder, args[0], args[1].type))

        return types.void(types.int64, kind), generate

    return load, store


_load_int, _store_int = _accessors(types.int64)
_load_float, _store_float = _accessors(types.float64)
_load_ref, _ = _accessors(types.int32)
_load_byte, _ = _accessors(types.uint8)


@intrinsic
def _load_counter(typing, address):
    """An atomic load that no earlier or later read can cross."""

    def generate(context, builder, signature, args):
        builder.fence("acquire")
        return builder.load_atomic(_pointer(builder, args[0], _I64), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def _add_counter(typing, address, amount):
    """An atomic add that no read or write can cross. Returns the value before."""

    def generate(context, builder, signature, args):
        before = builder.atomic_rmw("add", _pointer(builder, args[0], _I64), args[1], "seq_cst")
        builder.fence("seq_cst")
        return before

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _prefetch(typing, address):
    def generate(context, builder, signature, args):
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_pointer(builder, args[0]), _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), generate


@intrinsic
def _copy(typing, target, source, nbytes):
    """memcpy, with the sizes of flags, rewards, ids and cache lines as single moves."""

    def generate(context, builder, signature, args):
        to, origin = _pointer(builder, args[0]), _pointer(builder, args[1])
        general, end = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(args[2], general)
        for nbytes in (1, 4, 8, 16, 64, None):
            block = general if nbytes is None else builder.append_basic_block()
            if nbytes is not None:
                switch.add_case(_I64(nbytes), block)
            builder.position_at_end(block)
            cgutils.raw_memcpy(builder, to, origin, args[2] if nbytes is None else _I64(nbytes), 1)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _zero(typing, target, nbytes):
    def generate(context, builder, signature, args):
        cgutils.memset(builder, _pointer(builder, args[0]), args[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _stream_line(typing, target, source):
    """Copy 64 bytes to the start of a cache line, past the caches. `_add_counter` fences it."""

    def generate(context, builder, signature, args):
        line = ir.VectorType(_I64, 8)
        value = builder.load(_pointer(builder, args[1], line), align=1)
        store = builder.store(value, _pointer(builder, args[0], line), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def _same(typing, first, second, nbytes):
    def generate(context, builder, signature, args):
        kind = ir.FunctionType(_I32, [_I8.as_pointer(), _I8.as_pointer(), _I64])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        pointers = [_pointer(builder, address) for address in args[:2]]
        return builder.icmp_signed("==", builder.call(function, [*pointers, args[2]]), _I32(0))

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def _lz4(typing, function, source, target, nbytes, room):
    """Call LZ4's function to compress, or the one to decompress, by its address."""

    def generate(context, builder, signature, args):
        kind = ir.FunctionType(_I32, [_I64, _I64, _I32, _I32])
        sizes = [builder.trunc(size, _I32) for size in args[3:]]
        return builder.sext(
            builder.call(_pointer(builder, args[0], kind), [*args[1:3], *sizes]), _I64
        )

    return types.int64(*[types.int64] * 5), generate


@intrinsic
def _random(typing, counter):
    """SplitMix64 of a counter, as a float in [0, 1)."""

    def generate(context, builder, signature, args):
        value = builder.mul(args[0], _I64(0x9E3779B97F4A7C15))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value = builder.xor(value, builder.lshr(value, _I64(shift)))
            value = builder.mul(value, _I64(factor))
        top = builder.sitofp(builder.lshr(value, _I64(11)), ir.DoubleType())
        return builder.fmul(top, ir.DoubleType()(2.0**-53))

    return types.float64(types.int64), generate


_GROUPS: dict[str, list[tuple[Any, str]]] = {}
_compiling = threading.Lock()


def _kernel(group: str, signature: str, *, nogil: bool = False) -> Callable[[Any], Any]:
    """Declare a kernel. Only long ones give up the GIL: winning it back can take 5 ms."""

    def declare(function: Any) -> Any:
        options = {"nogil": nogil, "error_model": "numpy", "no_cfunc_wrapper": True}
        try:
            kernel = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # There is no folder to keep the cache in.
            kernel = numba.njit(**options)(function)
        _GROUPS.setdefault(group, []).append((kernel, signature))
        return kernel

    return declare


def prepare(*groups: str) -> None:
    """Compile or load kernels now, so that it never happens on a loop or under a lock."""
    with _compiling:
        for group in groups:
            for kernel, signature in _GROUPS[group]:
                if not kernel.signatures:
                    kernel.compile(signature.replace("[]", "[::1]").replace("[,]", "[:, ::1]"))
                    kernel.disable_compile()


@_kernel("write", "(i8, i8)")
def add(address, amount):
    """Add to a shared counter, with a full fence. Returns the value before."""
    return _add_counter(address, amount)


@numba.njit(inline="always")
def _row_address(plan, leaf, i, j):
    base = plan[leaf, BASE]
    if plan[leaf, OUTER_PIECE] or plan[leaf, INNER_PIECE]:
        base = _load_int(base + i * plan[leaf, OUTER_PIECE] + j * plan[leaf, INNER_PIECE])
    return base + i * plan[leaf, OUTER] + j * plan[leaf, INNER]


@_kernel("frames", "(i8[,], i8, i8[], i8[])")
def locate(plan, inner, select, addresses):
    """Find the selected rows of a plan's first leaf."""
    for k in range(len(select)):
        addresses[k] = _row_address(plan, 0, select[k] // inner, select[k] % inner)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _copy_long(pairs, count, nbytes):
    """Copy to `pairs[k, 0]` from `pairs[k, 1]`. Four streams at once keep memory a fifth busier."""
    lines = nbytes & -64
    for k in range(0, count - 3, 4):
        for line in range(0, lines, 64):
            for stream in range(k, k + 4):
                _prefetch(pairs[stream, 1] + line + _AHEAD)
                _copy(pairs[stream, 0] + line, pairs[stream, 1] + line, 64)
    for k in range(count):
        done = lines if k < count & -4 else 0
        _copy(pairs[k, 0] + done, pairs[k, 1] + done, nbytes - done)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _copied_as_blocks(plan, inner, select, slots, start):
    """Make one copy a leaf, if short rows lie side by side both where they are and will be."""
    count = len(select)
    for leaf in range(len(plan)):
        nbytes, pieces = plan[leaf, LENGTH], plan[leaf, OUTER_PIECE] or plan[leaf, INNER_PIECE]
        if pieces or nbytes >= _LONG or not plan[leaf, INNER] == plan[leaf, TO_STRIDE] == nbytes:
            return False
    apart = count > inner
    for k in range(count):
        apart |= (select[k] != k) | (slots[k] != slots[0] + k)
    if apart or not count:
        return False
    for leaf in range(len(plan)):
        nbytes = plan[leaf, LENGTH]
        _copy(start + plan[leaf, TO] + slots[0] * nbytes, plan[leaf, BASE], count * nbytes)
    return True


@numba.njit(inline="always")
def _stream(target, source, nbytes):
    """Copy a long run of bytes past the caches."""
    done = -target & 63
    _copy(target, source, done)
    while done + 64 <= nbytes:
        _prefetch(source + done + 2 * _AHEAD)
        _stream_line(target + done, source + done)
        done += 64
    _copy(target + done, source + done, nbytes - done)


@_kernel("write", "(i8[,], i8, i8[], i8[], u1[], b1)", nogil=True)
def scatter_rows(plan, inner, select, slots, out, lasting):
    """Copy the selected rows of all leaves into their slots of columns in `out`.

    Rows that are neighbours both where they are and will be go as a run, one leaf at a time. Long
    `lasting` rows bypass the caches: nobody reads them soon, and the old bytes aren't fetched.
    """
    start, longest = np.int64(out.ctypes.data), _BLOCK
    if _copied_as_blocks(plan, inner, select, slots, start):
        return
    for leaf in range(len(plan)):
        longest = 1 if plan[leaf, INNER_PIECE] else longest
    i = j = k = expected = 0
    while k < len(select):
        row, slot, run = select[k], slots[k], 1
        if row != expected:
            i, j = row // inner, row % inner
        limit = min(longest, inner - j, len(select) - k)
        while run < limit and select[k + run] == row + run and slots[k + run] == slot + run:
            run += 1
        for leaf in range(len(plan)):
            nbytes, step, to_step = plan[leaf, LENGTH], plan[leaf, INNER], plan[leaf, TO_STRIDE]
            target, source = start + plan[leaf, TO] + slot * to_step, _row_address(plan, leaf, i, j)
            if lasting and nbytes >= _LONG:
                for n in range(run):
                    _stream(target + n * to_step, source + n * step, nbytes)
            else:
                for n in range(run):
                    _copy(target + n * to_step, source + n * step, nbytes)
        k, expected = k + run, row + run
        i, j = (i + 1, 0) if j + run == inner else (i, j + run)


@_kernel("frames", "(i8[], i8, i8, i8, i8[])", nogil=True)
def scatter(sources, target, stride, nbytes, slots):
    """Copy each source address's bytes into its slot of a column."""
    for k in range(len(sources)):
        _copy(target + slots[k] * stride, sources[k], nbytes)


@_kernel("write", "(i8[,], i8, u1[])")
def read_flags(plan, inner, flags):
    """Each row's ENDS and TERMINATES bits, from boolean leaves: done, terminated and truncated.

    An absent leaf has LENGTH 0. As in TorchRL, `done` alone means terminated.
    """
    for leaf in range(3):  # `flags` begins as zeros, and first gets a bit for each leaf.
        run, step = 1 if plan[leaf, INNER_PIECE] else inner, plan[leaf, INNER]
        for byte in range(plan[leaf, LENGTH]):
            for first in range(0, len(flags), run):
                source = _row_address(plan, leaf, first // inner, first % inner) + byte
                for k in range(run):
                    flags[first + k] |= (_load_byte(source + k * step) != 0) << leaf
    for k, found in enumerate(flags):
        terminated = found & 2 if plan[1, LENGTH] else found == 1
        flags[k] = (found != 0) * ENDS | (terminated != 0) * TERMINATES


@_kernel("write", "(i8[], i8[], u1[], i8[], i8[,])")
def split_episodes(names, order, flags, labels, episodes):
    """Label rows by episode, visiting them in `order` of name and time. Returns the count.

    An episode's line of `episodes` gets its first row, final row, size, name and final flags.
    """
    count = 0
    for k in range(len(order)):
        row = order[k]
        begins = k == 0 or names[row] != episodes[count - 1, 3] or episodes[count - 1, 4] & ENDS
        if begins or flags[row] & GAP:
            episodes[count, 0], episodes[count, 2], episodes[count, 3] = row, 0, names[row]
            count += 1
        episodes[count - 1, 1], episodes[count - 1, 4], labels[row] = row, flags[row] & 3, count - 1
        episodes[count - 1, 2] += 1
    return count


@_kernel("write", "(i8[], i8[], u1[], i8[])")
def mark_gaps(tracks, steps, flags, expected):
    """Flag each row whose step isn't the one that its track is expected to take next."""
    for k in range(len(flags)):
        if flags[k] < GAP:
            flags[k] |= GAP * (steps[k] != expected[tracks[k]])
            expected[tracks[k]] = steps[k] + 1


@_kernel("write", "(i8[], i8[], i8[], i8[], u1[], i8, i8)")
def link(links, backward, chains, last, flags, head, tail):
    """Give new rows their flags, and link each to the row before it in its chain, both ways."""
    capacity = len(links)
    slot = head % capacity
    for k in range(len(flags)):
        links[slot], backward[slot] = flags[k] & 3, 0
        if len(chains):
            before = last[chains[k]]
            if tail <= before < head + k and not flags[k] & GAP:
                distance = head + k - before
                earlier = slot - distance if slot >= distance else slot - distance + capacity
                links[earlier] = distance << 2 | links[earlier] & 3
                backward[slot] = distance << 1 | links[earlier] & ENDS
            last[chains[k]] = head + k
        slot = 0 if slot + 1 == capacity else slot + 1
    for _ in range(len(flags) if len(chains) else 0):  # Newest first, to count the runs.
        slot = capacity - 1 if slot == 0 else slot - 1
        word = links[slot]
        if word >> 2 and not word & ENDS:
            later = slot + (word >> 2)
            onward = links[later - capacity if later >= capacity else later]
            run = onward >> RUN_SHIFT if onward & (1 << RUN_SHIFT) - 1 == word else 0
            links[slot] = min(run + 1, _LONGEST_RUN) << RUN_SHIFT | word


@_kernel("read", "(i8[,], i8, i8, i8[])")
def draw_uniform(table, shift, seed, ids):
    """Draw ids, each valid row of each shard as likely. Returns whether there was any."""
    tails = np.empty(len(table), np.int64)
    firsts = np.empty(len(table), np.int64)
    total = 0
    for shard in range(len(table)):
        firsts[shard] = total
        if table[shard, META]:
            head = _load_counter(table[shard, META] + HEAD)
            tails[shard] = _load_counter(table[shard, META] + TAIL)
            total += max(0, head - tails[shard])
    if total == 0:
        return False
    for k in range(len(ids)):
        place = int(_random(seed + k) * total)
        shard = 0
        for other in range(1, len(table)):
            shard += place >= firsts[other]
        ids[k] = tails[shard] + place - firsts[shard] << shift | shard
    return True


@_kernel("read", "(i8[,], i8, i8[], b1, i8[,], u1[])", nogil=True)
def follow(table, shift, starts, cross, windows, flags):
    """Follow each start's links as far as they go. `flags` gets those of the last row reached."""
    for step in range(windows.shape[1]):  # Step by step, so that cache misses overlap.
        for k in range(len(starts)):
            row_id = starts[k] if step == 0 else windows[k, step]
            following = -1
            if row_id >= 0:
                shard, serial = row_id & ((1 << shift) - 1), row_id >> shift
                head = _load_counter(table[shard, META] + HEAD)
                word = _load_int(table[shard, LINKS] + serial % table[shard, CAPACITY] * 8)
                flags[k] = word & 3
                distance = word >> 2 & DISTANCE
                if distance and serial + distance < head and (cross or not word & ENDS):
                    following = row_id + (distance << shift)
            windows[k, step] = row_id
            if step + 1 < windows.shape[1]:
                windows[k, step + 1] = following


@_kernel("read", "(i8[,], i8, i8[], i8[], i8[,], b1[,], i8[], u1[])", nogil=True)
def around(table, shift, anchors, steps, ids, is_pad, oldest, stops):
    """Find the rows at rising `steps` from each anchor, or the nearest that its episode has.

    `oldest` gets the first row on the way, or -1 if that is evicted. `stops` gets MISSING if a step
    is evicted or still to come, and UNLINKED if the walk backward met a row that follows none.
    """
    zero = 0
    while steps[zero] < 0:
        zero += 1
    for k in range(len(anchors)):
        shard = anchors[k] & ((1 << shift) - 1)
        head = _load_counter(table[shard, META] + HEAD)
        tail, capacity = _load_counter(table[shard, META] + TAIL), table[shard, CAPACITY]
        serial, at, stop = anchors[k] >> shift, 0, 0
        for column in range(zero - 1, -1, -1):
            while at > steps[column]:
                word = _load_int(table[shard, BACKWARD] + serial % capacity * 8)
                if word == 0 or word & ENDS or serial - (word >> 1) < tail:
                    stop = UNLINKED if word == 0 else 0 if word & ENDS else MISSING
                    break
                serial, at = serial - (word >> 1), at - 1
            ids[k, column], is_pad[k, column] = serial << shift | shard, at > steps[column]
        oldest[k] = -1 if stop == MISSING else serial << shift | shard
        serial, at = anchors[k] >> shift, 0
        for column in range(zero, len(steps)):
            while at < steps[column]:
                word = _load_int(table[shard, LINKS] + serial % capacity * 8)
                jump = min(max(word >> RUN_SHIFT, 1), steps[column] - at)
                span = jump * (word >> 2 & DISTANCE)
                if word & ENDS or not 0 < span < head - serial:
                    stop |= 0 if word & ENDS else MISSING
                    break
                serial, at = serial + span, at + jump
            ids[k, column], is_pad[k, column] = serial << shift | shard, at < steps[column]
        stops[k] = stop


@_kernel("read", "(i8[,], i8, i8[], b1, i8[], i8[], u1[])", nogil=True)
def reach(table, shift, starts, cross, hops, lasts, flags):
    """Follow up to `hops[k]` links from each start, and leave there how many were followed.

    `lasts` and `flags` get the id and the flags of the row that was reached. The walks take turns,
    a jump each, so that one's next link is fetched from memory while the others move.
    """
    left, slots, walking, count = hops.copy(), np.empty_like(hops), np.empty_like(hops), 0
    for k in range(len(starts)):
        hops[k], lasts[k], flags[k] = 0, max(starts[k], -1), 0
        if starts[k] >= 0:
            shard = starts[k] & ((1 << shift) - 1)
            slots[k], walking[count] = (starts[k] >> shift) % table[shard, CAPACITY], k
            _prefetch(table[shard, LINKS] + slots[k] * 8)
            count += 1
    while count:
        turn, count = count, 0
        for k in walking[:turn]:
            shard, serial = lasts[k] & ((1 << shift) - 1), lasts[k] >> shift
            links, capacity = table[shard, LINKS], table[shard, CAPACITY]
            head, word = _load_counter(table[shard, META] + HEAD), _load_int(links + slots[k] * 8)
            jump, flags[k] = min(max(word >> RUN_SHIFT, 1), left[k] - hops[k]), word & 3
            span = jump * (word >> 2 & DISTANCE)
            if 0 < span < min(head - serial, capacity) and (cross or not word & ENDS):
                slots[k] += span - capacity if slots[k] + span >= capacity else span
                _prefetch(links + slots[k] * 8)
                hops[k], lasts[k], walking[count] = hops[k] + jump, lasts[k] + (span << shift), k
                count += 1


@_kernel("read", "(i8[,], i8, i8[], b1[])")
def mark_valid(table, shift, ids, valid):
    """Mark the ids that are still in their rings. Returns how many are not."""
    stale, known, head, tail = 0, -1, 0, 0
    for k in range(len(ids)):
        shard, serial = ids[k] & ((1 << shift) - 1), ids[k] >> shift
        if shard != known:
            known, meta = shard, table[shard, META] if shard < len(table) else 0
            head, tail = (
                (_load_counter(meta + HEAD), _load_counter(meta + TAIL)) if meta else (0, 0)
            )
        valid[k] = head > serial >= tail
        stale += not valid[k]
    return stale


@_kernel("read", "(i8[,],)")
def versions(table):
    """The sum of the rings' versions, or -1 while rows are being rewritten in any."""
    total = 0
    for shard in range(len(table)):
        if table[shard, META]:
            version = _load_counter(table[shard, META] + VERSION)
            if version & 1:
                return -1
            total += version
    return total


@_kernel("read", "(i8, f8[])")
def uniform(seed, out):
    """Fill `out` with random numbers in [0, 1)."""
    for k in range(len(out)):
        out[k] = _random(seed + k)


@_kernel("read", "(i8[], i8, i8, i8[], i8[,])")
def find_rows(row, shift, shard, ids, found):
    """Put the place and the slot of each of a ring's rows among `ids` into `found`'s two lines."""
    tail, head, count = _load_counter(row[META] + TAIL), _load_counter(row[META] + HEAD), 0
    for k in range(len(ids)):
        if ids[k] & ((1 << shift) - 1) == shard and tail <= ids[k] >> shift < head:
            found[0, count], found[1, count] = k, (ids[k] >> shift) % row[CAPACITY]
            count += 1
    return count


@numba.njit(inline="always")
def _copy_short(target, source, nbytes):
    """Two moves that overlap take less time than a call of memcpy."""
    if 16 < nbytes <= 32:
        _copy(target, source, 16)
        _copy(target + nbytes - 16, source + nbytes - 16, 16)
    elif 64 < nbytes <= 128:
        _copy(target, source, 64)
        _copy(target + nbytes - 64, source + nbytes - 64, 64)
    else:
        _copy(target, source, nbytes)


@_kernel("read", "(i8[,], i8, i8[], i8[,], i8, i8[])", nogil=True)
def gather(table, shift, ids, plan, record_bytes, outputs):
    """Copy rows to the addresses `outputs`, as `plan` says. An id of -1 gives zeros."""
    rows, fetched = np.zeros((len(ids), 3), np.int64), 0
    pairs = np.empty((_GATHERED, 2), np.int64)
    for k in range(len(ids)):
        if ids[k] >= 0:
            shard = ids[k] & ((1 << shift) - 1)
            slot = np.int64(np.uint64(ids[k] >> shift) % np.uint64(table[shard, CAPACITY]))
            rows[k, 0], rows[k, 1], rows[k, 2] = table[shard, DATA], slot, table[shard, META]
    for first in range(0, len(ids), _GATHERED):
        count, places = min(_GATHERED, len(ids) - first), rows[first:]
        for run in range(len(plan)):
            # A few of the next rows are asked for between runs, as a burst would stall the copies.
            while fetched < min(first + _GATHERED + _GATHERED * (run + 1) // len(plan), len(ids)):
                record, fetched = rows[fetched, 0] + rows[fetched, 1] * record_bytes, fetched + 1
                for line in range(record & -64, record + record_bytes, 64):
                    _prefetch(line)
            offset, stride, nbytes = plan[run, SOURCE], plan[run, SOURCE_STRIDE], plan[run, NBYTES]
            refs, refs_stride = plan[run, REFS], plan[run, REFS_STRIDE]
            step, long = plan[run, TARGET_STRIDE], 0
            target = outputs[plan[run, OUTPUT]] + plan[run, TARGET] + first * step
            for k in range(count):
                data, slot = places[k, 0], places[k, 1]
                if not data:
                    _zero(target + k * step, nbytes)
                    continue
                if refs:
                    slot = _load_ref(places[k, 2] + refs + slot * refs_stride)
                source = data + offset + slot * stride
                if nbytes < _LONG:
                    _copy_short(target + k * step, source, nbytes)
                else:
                    pairs[long, 0], pairs[long, 1] = target + k * step, source
                    long += 1
            if long:
                _copy_long(pairs, long, nbytes)


@_kernel("tree", "(f8[], f8)")
def raise_to(priorities, alpha):
    """Turn priorities into masses, in place. Returns the place of the first bad one, or -1."""
    for k in range(len(priorities)):
        if not 0 <= priorities[k] < np.inf:
            return k
        mass = min(max(priorities[k] ** alpha, LIGHTEST), HEAVIEST)
        priorities[k] = mass if priorities[k] or not alpha else TINY
    return -1


@_kernel("tree", "(f8[], f8, f8, f4[])")
def weigh(masses, least, beta, weights):
    """Importance weights. Priority zero, or an update since the draw, would give one above 1."""
    for k in range(len(masses)):
        weights[k] = (
            np.exp(np.float32(beta * np.log(least / masses[k]))) if 0 < least < masses[k] else 1
        )


@_kernel("tree", "(i8[,], i8, i8, i8[], f8[])")
def draw_prioritized(table, shift, seed, ids, masses):
    """Draw ids by mass, without the tree's lock. Returns how many were not thrown off by a write.

    Those come first in `ids` and `masses`.
    """
    totals = np.empty(len(table), np.float64)
    heads = np.empty(len(table), np.int64)
    shards = np.empty(len(ids), np.int64)
    before = np.empty(8, np.float64)
    before[0] = 0.0
    total, depth, fallback = 0.0, 0, 0
    for shard in range(len(table)):
        totals[shard] = 0.0
        if table[shard, META]:
            depth = table[shard, DEPTH]
            heads[shard] = _load_counter(table[shard, META] + HEAD)
            totals[shard] = _load_float(table[shard, SUMS + depth - 1])
            total += totals[shard]
            fallback = shard if totals[shard] > 0 else fallback
    if total == 0:
        return 0
    for k in range(len(ids)):
        rest, passed, skipped, shard = _random(seed + k) * total, 0.0, 0.0, 0
        for other in range(fallback):  # Without branches, which would be guessed wrong.
            passed += totals[other]
            shard += passed <= rest
            skipped += totals[other] * (passed <= rest)
        ids[k], masses[k], shards[k] = 0, rest - skipped, shard
    for level in range(depth - 2, -1, -1):  # Level by level, so that cache misses overlap.
        for k in range(len(ids)):
            children = table[shards[k], SUMS + level] + ids[k] * 64
            rest, passed, child = masses[k], 0.0, 0
            for sibling in range(7):
                passed += _load_float(children + sibling * 8)
                before[sibling + 1] = passed
                child += passed <= rest
            while _load_float(children + child * 8) == 0 and child:  # Rounding ran off the end.
                child -= 1
            ids[k], masses[k] = ids[k] * 8 + child, rest - before[child]
            if level:
                _prefetch(table[shards[k], SUMS + level - 1] + ids[k] * 64)
    drawn = 0
    for k in range(len(ids)):
        shard, capacity = shards[k], table[shards[k], CAPACITY]
        mass = _load_float(table[shard, SUMS] + ids[k] * 8)
        serial = heads[shard] - 1 - (heads[shard] - 1 + capacity - ids[k]) % capacity
        if mass > 0 and serial >= 0:
            ids[drawn], masses[drawn] = serial << shift | shard, mass
            drawn += 1
    return drawn


@_kernel("tree", "(i8[], i8[], i8)")
def refresh_tree(row, nodes, count):
    """Recompute all that lies above the first `count` leaves in `nodes`, which it overwrites."""
    for level in range(1, row[DEPTH]):
        parents = 0
        for k in range(count):
            node = nodes[k] >> 3
            if parents == 0 or node != nodes[parents - 1]:
                nodes[parents] = node
                parents += 1
                _prefetch(row[SUMS + level - 1] + node * 64)
                _prefetch(row[MINIMA + level - 1] + node * 64)
        count = parents
        width = (row[CAPACITY] - 1 >> 3 * level) + 1
        if width < count:  # Near the root, the whole level is less work.
            count = width
            for k in range(count):
                nodes[k] = k
        for k in range(count):
            sums, minima = row[SUMS + level - 1], row[MINIMA + level - 1]
            total, least = 0.0, np.uint64(-1)
            for child in range(8):
                total += _load_float(sums + nodes[k] * 64 + child * 8)
                # Positive floats order as their bits do. TINY and 0 wrap round to the top.
                bits = _load_int(minima + nodes[k] * 64 + child * 8)
                least = min(least, np.uint64(bits - _ABOVE_TINY))
            _store_float(row[SUMS + level] + nodes[k] * 8, total)
            bits = np.int64(least)
            _store_int(row[MINIMA + level] + nodes[k] * 8, bits + _ABOVE_TINY if bits >= 0 else 0)


@_kernel("tree", "(i8[], i8, i8, i8[], f8[], i8[])")
def set_leaves(row, shift, shard, ids, masses, nodes):
    """Set the masses of this shard's valid ids. Returns their count, and the largest mass."""
    head, tail = _load_counter(row[META] + HEAD), _load_counter(row[META] + TAIL)
    count, largest = 0, 0.0
    for k in range(len(ids)):
        serial, nodes[count] = ids[k] >> shift, k
        count += (ids[k] & ((1 << shift) - 1) == shard) & (tail <= serial) & (serial < head)
    for n in range(count):
        mass, nodes[n] = masses[nodes[n]], (ids[nodes[n]] >> shift) % row[CAPACITY]
        if _load_float(row[SUMS] + nodes[n] * 8):  # A stale row's mass is 0, and stays so.
            _store_float(row[SUMS] + nodes[n] * 8, mass)
        largest = max(largest, mass)
    return count, largest


@_kernel("tree", "(i8[], i8[], f8[], f8[], i8, i8, i8, i8, b1, i8[])")
def admit_starts(links, backward, masses, admitted, tail, first, end, length, cross, slots):
    """Copy to `admitted` the mass of each row whose window the rows `[first, end)` complete.

    Their slots go into `slots`, which has room for one a new row. Returns how many there are.
    """
    capacity, count = len(links), 0
    for newest in range(first, end):
        word = links[newest % capacity]
        if word >> 2 and (cross or not word & ENDS):
            continue  # The walk back from a later row passes this one.
        serial, rows = newest, 1
        while count < len(slots):
            slot = serial % capacity
            if rows >= length:
                if admitted[slot] > 0:
                    break
                admitted[slot], slots[count] = masses[slot], slot
                count += masses[slot] > 0
            serial, rows = serial - (backward[slot] >> 1), rows + 1
            if not backward[slot] or serial < tail or (backward[slot] & ENDS and not cross):
                break
    return count


@numba.njit(inline="always")
def _equal(first, nbytes, second, other_nbytes):
    return nbytes == other_nbytes and (first == second or _same(first, second, nbytes))


@_kernel("frames", "(i8[,], i8[,], i8[], i8[,], i8[,], i8[,], i8[,], i8[])", nogil=True)
def match_values(addresses, lengths, chains, last, last_lengths, last_codes, codes, fresh):
    """Find the values that rows share, by comparing bytes. Returns how many are new.

    A row has a stack of values for a key, and may have another for its twin under "next". Each
    value gets a code: a stored value's, or `-1 - n` for the new one at the flat index `fresh[n]`.
    The `last` arrays describe each chain's latest stack, with lengths of -1 for none.
    """
    stack, width, count = last.shape[1], addresses.shape[1], 0
    for k in range(len(chains)):
        chain, row, sizes = chains[k], addresses[k], lengths[k]
        for p in range(width):
            shifted = p - stack + 1
            if p < stack and _equal(row[p], sizes[p], last[chain, p], last_lengths[chain, p]):
                codes[k, p] = last_codes[chain, p]
            elif 0 < shifted < stack and _equal(row[p], sizes[p], row[shifted], sizes[shifted]):
                codes[k, p] = codes[k, shifted]
            elif p and _equal(row[p], sizes[p], row[p - 1], sizes[p - 1]):  # A new stack's padding.
                codes[k, p] = codes[k, p - 1]
            else:
                fresh[count], codes[k, p] = k * width + p, -1 - count
                count += 1
        for p in range(stack):
            last[chain, p], last_lengths[chain, p] = row[p - stack], sizes[p - stack]
            last_codes[chain, p] = codes[k, p - stack]
    return count


@_kernel("heap", "(i8[], i8, i8[], i8[], i8[], i8[])", nogil=True)
def write_values(heap, cursor, pages, sources, lengths, refs):
    """Copy values into a heap from `cursor` on, and then into `pages`. Returns the new cursor.

    `heap` has the addresses of the pages' successors, and of the pages.
    """
    taken = 0
    for k in range(len(sources)):
        done = refs[k] = 0
        while done < lengths[k]:
            if cursor % PAGE == 0:
                if done:
                    _store_int(heap[0] + (cursor // PAGE - 1) * 8, pages[taken])
                cursor, taken = pages[taken] * PAGE, taken + 1
            if not done:
                refs[k] = cursor // 8 << LENGTH_BITS | lengths[k]
            step = min(lengths[k] - done, PAGE - cursor % PAGE)
            _copy(heap[1] + cursor, sources[k] + done, step)
            cursor, done = cursor + step + 7 & -8, done + step
    return cursor


@_kernel("heap", "(i8[,], i8[], i8[], i8[])", nogil=True)
def read_values(heaps, shards, refs, targets):
    """Copy each ref's value from its shard's heap to its target address."""
    for k in range(len(refs)):
        _prefetch(heaps[shards[k], 1] + (refs[k] >> LENGTH_BITS) * 8)
    for k in range(len(refs)):
        place, length = (refs[k] >> LENGTH_BITS) * 8, refs[k] & (1 << LENGTH_BITS) - 1
        done = 0
        while done < length:
            step = min(length - done, PAGE - place % PAGE)
            _copy(targets[k] + done, heaps[shards[k], 1] + place, step)
            done += step
            if done < length:
                place = _load_int(heaps[shards[k], 0] + place // PAGE * 8) * PAGE


@_kernel("heap", "(i8[], i8[], i8[], i8[])")
def list_pages(successors, refs, counts, pages):
    """Fill `pages` with the first `counts[k]` pages of each ref's chain."""
    done = 0
    for k in range(len(refs)):
        page = (refs[k] >> LENGTH_BITS) * 8 // PAGE
        for _ in range(counts[k]):
            pages[done], page, done = page, successors[page], done + 1


@_kernel("heap", "(i8, i8[], i8, u1[], i8[], i8[])", nogil=True)
def compress(function, sources, nbytes, out, addresses, lengths):
    """Compress frames into `out`, which has the same room for each, and leave no gaps."""
    target = np.int64(out.ctypes.data)
    for k in range(len(sources)):
        addresses[k] = target
        lengths[k] = _lz4(function, sources[k], target, nbytes, len(out) // len(sources))
        target += lengths[k]


@_kernel("heap", "(i8, i8[], i8[], u1[,])", nogil=True)
def decompress(function, sources, lengths, out):
    """Unpack each value into its line of `out`, or give zeros for none. Returns how many failed."""
    failed, nbytes = 0, out.shape[1]
    for k in range(len(sources)):
        target = np.int64(out.ctypes.data) + k * nbytes
        if lengths[k]:
            failed += _lz4(function, sources[k], target, lengths[k], nbytes) != nbytes
        else:
            _zero(target, nbytes)
    return failed


@_kernel("frames", "(i8[], i8, i8, i8[])")
def find_free(last_use, hand, tail, blocks):
    """Fill `blocks` with a pool's free ones, going round once from `hand`. Returns how many."""
    count = 0
    for step in range(len(last_use)):
        if count == len(blocks):
            break
        block = hand + step if hand + step < len(last_use) else hand + step - len(last_use)
        blocks[count] = block
        count += last_use[block] <= tail
    return count


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
def _past_read(states, first, end):
    """The first serial from `first` on that isn't read. It notes how far that was, for next time.

    A read row's state is minus the number of rows, from it on, that are known to be read.
    """
    serial = first
    while serial < end and states[serial % len(states)] < 0:
        serial -= states[serial % len(states)]
    if serial > first:
        states[first % len(states)] = first - serial
    return serial


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
def _set_state(states, words, serial, state):
    words[REACH] = max(words[REACH], serial + 1)
    states[serial % len(states)] = state


@_kernel("queue", "(i8[], i8[], i8[], i8[], i8, i8, i8, i8, b1, b1, i8[,])")
def claim(links, states, versions, words, tail, head, mark, oldest, cross, flush, runs):
    """Fill lines of `runs` with linked, unread serials, and mark those. Returns how many lines.

    It drops the rows on its way whose versions are before `oldest`. With no lines, it drops all.
    """
    capacity, count, first = len(links), 0, _past_read(states, tail, head)
    while first < head and (count < len(runs) or not len(runs)):
        if not states[first % capacity] and 0 <= versions[first % capacity] < oldest:
            _set_state(states, words, first, -1)
            words[STALE] += 1
        serial, length, whole = first, 0, True
        while len(runs) and length < runs.shape[1] and not states[serial % capacity]:
            if 0 <= versions[serial % capacity] < oldest:
                break
            runs[count, length], word = serial, links[serial % capacity]
            serial, length = serial + (word >> 2 & DISTANCE), length + 1
            if word & ENDS and not cross:
                break
            if not word >> 2:
                whole = length == runs.shape[1]
                break
        for step in range(length):
            if whole or flush:
                _set_state(states, words, runs[count, step], mark)
            else:
                runs[count, step] = -1
        count += length > 0 and (whole or flush)
        first = _past_read(states, first + 1, head)
    return count


@_kernel("queue", "(i8[], i8[], i8[,], i8[], i8, i8, i8, i8, i8, i8[], i8[,])")
def claim_episodes(links, backward, rows, words, tail, head, mark, oldest, now, pids, runs):
    """Fill lines of `runs` with whole episodes, in the order of their last rows, and mark those.

    It drops the episodes on its way that are stale, or can't become whole. With no lines, it drops
    all such. `rows` has the states, versions and marks. A writer is gone if its lease ended before
    `now`, or `pids` has its negated pid; the pids of other writers are added there.

    Returns how many lines it filled, and what stopped it: an episode's length that is more than a
    line holds, -1 for rows that were written as no episodes, or 0.
    """
    states, versions, marks = rows[0], rows[1], rows[2]
    capacity, count, last = len(links), 0, tail - 1
    while count < len(runs) or not len(runs):
        last = _past_read(states, last + 1, head)
        if last >= head:
            break
        word, writer = links[last % capacity], marks[last % capacity] >> MARK_BITS
        if marks[last % capacity] & NO_EPISODES:
            return count, -1
        later = last if word & ENDS else last + (word >> 2 & DISTANCE)
        if states[last % capacity] or (later > last and states[later % capacity] >= 0):
            continue
        first, length, stale = last, 1, False
        while True:
            stale |= 0 <= versions[first % capacity] < oldest
            back = backward[first % capacity]
            earlier = first - (back >> 1)
            if not back or back & 1 or earlier < tail or states[earlier % capacity]:
                break
            first, length = earlier, length + 1
        if back and not back & 1 and earlier >= tail and states[earlier % capacity] > 0:
            continue  # Its earlier rows are in a claim, and may yet come back.
        if not word & ENDS and now >= 0:
            place = 0
            while place < len(pids) - 1 and pids[place] and abs(pids[place]) != writer:
                place += 1
            if -writer > now or (writer > 0 and pids[place] != -writer):
                pids[place] = pids[place] or max(writer, 0)
                if first == tail:
                    words[UNFINISHED] = first + 1
                continue
        whole = word & ENDS != 0 and marks[first % capacity] & FIRST_STEP != 0
        if whole and not stale and not len(runs):
            continue
        if whole and not stale and length > runs.shape[1]:
            return count, length
        for step in range(length):
            if whole and not stale:
                runs[count, step] = first
            _set_state(states, words, first, mark if whole and not stale else -1)
            first += links[first % capacity] >> 2 & DISTANCE
        if whole and not stale:
            count += 1
        else:
            words[STALE if whole else DROPPED] += length
    return count, 0


@_kernel("queue", "(i8[], i8, i8, i8, b1, i8)")
def settle(states, tail, reach, token, read, now):
    """End a token's claim. Returns the oldest serial that isn't read, and the read rows past it."""
    oldest, ahead, serial = tail, 0, tail
    while serial < reach:
        slot = serial % len(states)
        if states[slot] > 0:
            if states[slot] & (1 << TOKEN_BITS) - 1 == token:
                states[slot] = -1 if read else 0
            elif states[slot] >> TOKEN_BITS < now:
                states[slot] = -1
        end = _past_read(states, serial, reach)
        oldest, ahead = (end, ahead) if oldest == serial else (oldest, ahead + end - serial)
        serial = max(end, serial + 1)
    return oldest, ahead


@_kernel("restore", "(i8[], i8[])")
def label_chains(links, chains):
    """Number the chains of rows that `links` joins, in order of first row. Returns their count."""
    count = 0
    for k in range(len(links)):
        if chains[k] < 0:
            chains[k] = count
            count += 1
        if 0 < links[k] >> 2 < len(links) - k:
            chains[k + (links[k] >> 2)] = chains[k]
    return count
