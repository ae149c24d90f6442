# What each shell script in benchmark/ starts with. Its --help is its opening comment.
set -euo pipefail
case ${1:-} in -h | --help) exec sed -n '/^\. /q; s/^#$//p; s/^# //p' "$0" ;; esac
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scripts=$root/lm_human_preference_details # `"$PYTHON" "$scripts" policy` is lmhp-policy, installed or not
[ -n "${PYTHON:-}" ] || PYTHON=$(command -v "$root/.venv/bin/python" || echo python3)
export THP_MEM_ALLOC_ENABLE=${THP_MEM_ALLOC_ENABLE:-1} # huge pages spare a CPU run many page faults
refuse() { echo "error: $1" >&2; exit 2; }
todo() { [ ! -e "$1" ] || { echo "Keeping $1, which is done; delete it to make it anew."; false; }; }
