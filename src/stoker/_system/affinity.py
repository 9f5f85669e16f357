"""The cores that this process was given, before an OpenMP runtime bound its main thread."""

import ctypes
import os


def allowed_cores() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores, places = os.sched_getaffinity(0), _openmp_places()
    # Under OMP_PROC_BIND or OMP_PLACES, importing torch binds the thread to the first place.
    return set().union(*places) if places and cores == places[0] else cores


def _openmp_places() -> list[set[int]]:
    runtime = ctypes.CDLL(None)  # torch loads its OpenMP runtime for all to see.
    if not hasattr(runtime, "omp_get_num_places") or not runtime.omp_get_proc_bind():
        return []
    places = []
    for place in range(runtime.omp_get_num_places()):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places
