# Completion for webhook-tap. In config.fish: webhook-tap completions fish | source
function __webhook_tap_complete
    set -l program (string replace -r '^~/' "$HOME/" -- (commandline -opc)[1])
    set -l line (commandline -pc | string collect)
    set -l answer (printf '%s\0' "$line" | $program __complete 2>/dev/null)
    set -l word (commandline -ct)
    if test "$answer[-1]" = :0
        # Fish completes files for a command that it does not know.
        complete -C "__webhook_tap_files $word"
    else
        set -l flag (string match -r -- '^-[^=]*=' "$word")
        printf '%s\n' "$flag"(string match -v ':*' -- $answer)
    end
end
complete -c webhook-tap -e
complete -c webhook-tap -f -a '(__webhook_tap_complete)'
