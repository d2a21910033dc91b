"""Limits that a process puts on itself. This imports no opwright, so a bare Python can run it by its path."""

import sys
import time

if sys.platform == "win32":
    import ctypes
    import struct
    from functools import cache

    _kernel = ctypes.windll.kernel32
    _kernel.CreateJobObjectW.restype = ctypes.c_void_p
    _SEM_FAILCRITICALERRORS, _SEM_NOGPFAULTERRORBOX = 0x1, 0x2
    _LIMIT_PROCESS_TIME, _LIMIT_PROCESS_MEMORY = 0x2, 0x100
    _EXTENDED_LIMIT_INFORMATION = 9
    #: Of JOBOBJECT_EXTENDED_LIMIT_INFORMATION: PerProcessUserTimeLimit in 100 ns, LimitFlags and ProcessMemoryLimit.
    _JOB_LIMITS = struct.Struct("<q8xI92xQ24x")

    def crash_quietly() -> None:
        """A crash opens no dialog, which would keep the process alive."""
        _kernel.SetErrorMode(_SEM_FAILCRITICALERRORS | _SEM_NOGPFAULTERRORBOX)

    @cache
    def _own_job() -> ctypes.c_void_p:
        job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        _kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # the handle that means this process
        return job

    def _limit(seconds: int, memory: int) -> bool:
        limits = _JOB_LIMITS.pack(seconds * 10**7, _LIMIT_PROCESS_TIME | _LIMIT_PROCESS_MEMORY, memory)
        return bool(_kernel.SetInformationJobObject(_own_job(), _EXTENDED_LIMIT_INFORMATION, limits, len(limits)))

else:
    import resource

    def crash_quietly() -> None:
        """A crash writes no core file."""
        _set(resource.RLIMIT_CORE, 0)

    def _set(kind: int, most: int) -> bool:
        """Only the soft limit, since a hard one could not be raised again."""
        try:
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
        except (ValueError, OSError):  # it is already lower, or this system does not offer it
            return False
        return True

    def _limit(seconds: int, memory: int) -> bool:
        return _set(resource.RLIMIT_CPU, seconds) & _set(resource.RLIMIT_AS, memory)


def limit(seconds: int, memory: int) -> bool:
    """End this process after so much more processor time, and refuse it more than so many bytes in all.

    A later call may raise them. The result tells whether the system took both.
    """
    crash_quietly()
    return _limit(seconds + round(time.process_time()), memory)
