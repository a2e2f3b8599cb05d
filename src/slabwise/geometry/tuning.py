"""The sizes and shares that decide how work is cut up. No answer depends on them.

They stand in one object, so that a test can make a small array behave like a large one.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    """The type of `tuning`, which is its only instance."""

    # Shares of the memory budget.

    idle_share: float = 1 / 16
    most_idle_bytes: int = 2**26
    """Buffers that are kept for reuse take that share, and at most this much."""
    held_share: float = 1 / 4
    """For the results of a job's barriers. What does not fit goes to scratch space."""
    workers_shares: tuple[float, ...] = (3 / 4, 1 / 3, 1 / 8)
    """The planner tries giving each of these to the workers. The rest is for the chunk cache."""
    result_cache_share: float = 1 / 8
    """For what the user's functions and models have returned."""
    inline_share: float = 1 / 16
    """An axis is short if one column of chunks along it fits in this share."""
    accumulator_share: float = 1 / 64
    """For one frame's counters in a statistic. Each worker holds a few of them."""
    block_share: float = 1 / 64
    """For one block of an array in scratch space."""
    returned_share: float = 1 / 8
    """For what one task sends back from a cluster, or writes to the journal."""
    shown_frame_share: float = 1 / 128
    """A frame of `map_frames` that is on the screen goes to scratch space if it is larger."""

    # Planning and running.

    region_bytes: int = 2**23
    """Work enough to hide a region's overhead, and small enough for the processor's cache."""
    smallest_shared_bytes: int = 2**19
    smallest_shared_work: int = 2**17
    """Smaller regions, without halos and with them, are not cut to give idle workers a part."""
    least_regions: int = 1
    """Regions that are not too small for that are cut until there are this many."""
    smallest_bulk_size: int = 2**24
    """A job on fewer values reads and writes its chunks one by one."""
    most_amplification: float = 2
    """If each chunk would be read more often than this, the planner looks for a spill."""
    smallest_inline_result: int = 2**12
    """A reduction with fewer values gets a pass of its own, even if its axes are short."""
    smallest_scattered_axis: int = 2**10
    """Shorter shuffles, such as of a cohort's columns, are done within each region."""
    fold_tile_size: int = 2**18
    """Floats are summed in tiles of up to this many values. It shows in the last bits of a sum."""
    label_tile_bytes: int = 2**26
    """Labelling works on tiles of about this size."""
    sent_bytes: int = 2**22
    """A cluster's workers are sent this much of a ragged store, and read the rest from disk."""
    patience_s: float = 2
    """How long a job waits for the budget before it goes first, or goes on without it."""
    smallest_task_bytes: int = 2**20
    """A task of a save that resumes or runs on a cluster is not made smaller than this."""
    task_bytes: int = 2**28
    """A task is made larger than this only where that saves much reading."""

    # Threads.

    tick_s: float = 0.1
    """How often a thread that waits for others shows their progress."""
    interrupt_wait_s: float = 0.5
    """How long Ctrl-C waits for a thread that is stuck in a slow call."""
    prefetched_steps: int = 2
    """How many planes the viewer prefetches in the direction in which a slider moves."""
    prefetch_pause_s: float = 0.25
    """After this long without a step, it prefetches the neighbours on every slider too."""

    # Operations.

    listed_positions: int = 2**16
    """A selection of up to this many positions is held as a list, and never as a bit mask."""
    gather_cell_size: int = 2**20
    """Indexing by points reads an input that has no chunks in cells of this many values."""
    product_block_size: int = 2**22
    shortest_product_block: int = 2**8
    """A matrix product is summed in blocks of about that many values, and at least these terms."""
    listed_samples: int = 2**17
    """Resampling lists up to this many input positions per axis, and else requests their range."""
    separable_tile_bytes: int = 2**20
    """A filter that goes axis by axis works on parts of this size, which fit the CPU's cache."""
    filter_line_length: int = 2**12
    """Such a filter cuts longer lines into pieces of about this length."""
    uncompiled_filter_terms: int = 2**26
    """Such a filter is not compiled for a job that adds up no more terms than this."""
    footprint_tile_bytes: int = 2**20
    """A filter with any other footprint works on parts of at least this size, if they fit."""
    footprint_halo_ratio: float = 1.25
    """Those parts grow until the halo makes them at most this many times as large."""
    shared_transform_bytes: int = 2**25
    """Axes share a pass of the distance transform while the work on them fits in this."""
    widest_transform_halo: int = 32
    """Labels that grow by more voxels than this go through the passes of that transform."""
    smallest_flooded_size: int = 2**18
    """The tiles of a watershed are made of cubes of about this many voxels, if those fit."""
    crop_batch_size: int = 2**22
    """`measure` reads the objects that begin in a box of about this many voxels together."""
    smallest_ball_bin_edge: int = 32
    """Balls are sorted into bins whose edges are at least this many voxels long."""
    balls_at_once: int = 2**14
    """How many balls are prepared for drawing together."""
    smallest_mapped_bytes: int = 2**16
    """A buffer of at least this size is mapped, so that freeing it returns it to the system."""

    # Formats and storage.

    raw_chunk_bytes: int = 2**22
    """A file without chunks, such as an npy file, is read in chunks of about this size."""
    local_gap_bytes: int = 2**13
    """On a local disk, reading a gap of this size between rows costs as much as one more call."""
    remote_gap_bytes: int = 2**20
    """Over a network, reading a gap of this size between rows costs as much as one more request."""
    tiff_chunk_bytes: int = 2**19
    """A TIFF file's strips, which are often tiny, are joined into chunks of about this size."""
    classic_tiff_bytes: int = 2**32 - 2**25
    """A larger TIFF file is written as BigTIFF, since classic TIFF ends at 4 GiB."""
    written_slab_bytes: int = 2**20
    """A file without chunks is written in slabs of about this size."""
    first_retry_pause_s: float = 0.1
    """The pause before an HTTP request is repeated, which grows fourfold with each failure."""
    remote_stamp_life_s: float = 2.0
    """How long small reads trust the last check that a remote file is unchanged."""
    follow_pause_s: float = 0.05
    """The longest pause between two looks at a source that is being followed."""
    live_view_pause_s: float = 0.25
    """The pause between two looks for new frames, by a viewer or a server that follows a movie."""
    follow_settling_s: float = 1.0
    """A frame that may still be written to counts as whole after this long without a change."""
    follow_patience_s: float = 5.0
    """A followed source may be unreadable for this long, as it is while its metadata is written."""

    # The cache on disk, and training.

    cached_at_once_bytes: int = 2**26
    """`Cache` fetches an array of up to this size at once, and a larger one as it is used."""
    smallest_cached_piece_bytes: int = 2**18
    """Smaller chunks of a source are joined, since each cached piece is a file."""
    fewest_cached_variants: int = 2**17
    """The index of fewer variants is built anew in each process, and not kept in the cache."""
    smallest_sampler_cell_size: int = 2**12
    """A sampler sums its weights over cells of at least this many voxels."""

    # Shares of the memory budget, outside the engine.

    held_file_share: float = 1 / 16
    """While `Cache` fetches a source, it may hold a file of up to this share in memory."""
    recorded_share: float = 1 / 2
    """The frames that wait to be written by `record` take up to this share."""
    most_recorded_bytes: int = 2**30
    """However large the budget is, they take no more than this."""
    waiting_tile_share: float = 1 / 8
    """The parts of a TIFF pyramid's tiles that wait for their neighbours take up to this share."""
    viewed_level_share: float = 1 / 8
    """The viewer adds coarser levels to an image until one fits in this share."""
    prefetched_plane_share: float = 1 / 32
    """A plane that takes more of the budget than this is not prefetched."""
    projection_share: float = 1 / 64
    """A snapshot's projection that would not fit in this share takes every n-th voxel."""


tuning = Tuning()
