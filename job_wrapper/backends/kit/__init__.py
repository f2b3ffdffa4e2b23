"""How the wrapper reaches a machine that lacks it.

    kit = pack(job)
    # Put kit.files side by side in any folder there. It may be read-only.
    # Give the job kit.secrets as variables, by the platform's safest means.
    # Run entry_command(folder), as the process that the platform signals.

The machine needs sh, bash, Python 3.10 or later and a temporary folder. Nothing is installed, and
the command and plain variables travel in a file, so no quoting touches them. The wrapper says in
its log what the machine lacks, and there it also returns a record that no bucket took. The runner
reads both, so a back end has only to relay the log whole and in order.
"""

from job_wrapper.backends.kit.packing import Kit, entry_command, pack, split_variables, stop_seconds
from job_wrapper.backends.kit.working_dir import list_working_dir

__all__ = ["Kit", "entry_command", "list_working_dir", "pack", "split_variables", "stop_seconds"]
