"""Builds the C codec. It is optional: where it cannot be compiled, the portable codec takes its place."""

import os
from glob import glob

from setuptools import Extension, setup

SOURCES = "shardstream/native/src"

setup(
    ext_modules=[
        Extension(
            "shardstream.native._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[] if os.name == "nt" else ["-O3", "-fvisibility=hidden"],
            libraries=[] if os.name == "nt" else ["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
