"""Run the named jobs, or all of them, and print their rows as Markdown."""

import platform
import sys
from functools import partial

import torch

from benchmarks import (
    audit,
    backends,
    causalgym,
    chat,
    commands,
    discovery,
    generation,
    language,
    llama_cpp,
    post,
    sizes,
    toys,
    tracing,
)

JOBS = {
    "convergence": toys.convergence,
    "throughput": toys.throughput,
    "vary-one": toys.vary_one,
    "directions": language.directions,
    "matrices": language.matrices,
    "agreement": backends.agreement,
    "reading": backends.reading,
    "fused": backends.fused_blocks,
    "start-up": commands.start_up,
    "commands": commands.whole,
    "sizes": sizes.calls,
    "false-passes": audit.false_passes,
    "true-passes": audit.true_passes,
    "pairs-needed": audit.pairs_needed,
    "generation": generation.steering,
    "post-causes": post.causes,
    "discovery": discovery.methods,
    "trace": tracing.against_patching,
    "chat": chat.steering,
    "llama-cpp": llama_cpp.layers,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(JOBS)
    if names[0] == "causalgym" and names[1:]:  # It alone takes a file, so it is never a default.
        JOBS, names = {"causalgym": partial(causalgym.causalgym, *names[1:])}, names[:1]
    if unknown := set(names) - set(JOBS):
        sys.exit(f"no job {min(unknown)!r}; there are {', '.join(JOBS)}, and causalgym FILE")
    print(f"{platform.platform()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in names:
        print(f"\n{name}")
        for row in JOBS[name]():
            print("|", " | ".join(row), "|", flush=True)
