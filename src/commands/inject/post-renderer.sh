#!/bin/sh
# Helm drops a post-renderer's stderr, so warnings and refusals go to Helm's own, or to the terminal.
# Not to a regular file, where Helm would write over them.
for place in "/proc/$PPID/fd/2" /dev/tty; do
  if [ ! -f "$place" ] && (: >>"$place") 2>/dev/null; then
    exec 2>>"$place"
    break
  fi
done
exec "$(dirname "$0")/webhook-tap" inject --post-render "$@"
