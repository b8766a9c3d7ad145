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
    notebooks,
    post,
    sizes,
    toys,
    tracing,
    words,
)

JOBS = {
    "convergence": toys.convergence,
    "throughput": toys.throughput,
    "vary-one": toys.vary_one,
    "directions": language.directions,
    "swaps": backends.swaps,
    "agreement": backends.agreement,
    "reading": backends.reading,
    "hooked-generation": backends.hooked_generation,
    "start-up": commands.start_up,
    "commands": commands.whole,
    "notebooks": notebooks.whole,
    "busy": commands.busy,
    "new-words": words.unseen,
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
# These need arguments, so they never run by default.
WITH_ARGUMENTS = {"causalgym": causalgym.causalgym, "release": commands.release}

if __name__ == "__main__":
    names = sys.argv[1:] or list(JOBS)
    if not set(names[1:]) <= set(JOBS) and (job := (JOBS | WITH_ARGUMENTS).get(names[0])):
        JOBS, names = {names[0]: partial(job, *names[1:])}, names[:1]
    if unknown := set(names) - set(JOBS):
        known = f"{', '.join(JOBS)}, causalgym FILE and release FOLDER"
        sys.exit(f"no job {min(unknown)!r}; there are {known}")
    machine = platform.platform(), torch.backends.cpu.get_cpu_capability()
    print(*machine, f"{torch.get_num_threads()} threads", f"torch {torch.__version__}", sep=", ")
    for name in names:
        print(f"\n{name}")
        for row in JOBS[name]():
            print("|", " | ".join(row), "|", flush=True)
