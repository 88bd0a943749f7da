# Completion for webhook-tap. In ~/.bashrc: eval "$(webhook-tap completions bash)"
# shellcheck shell=bash
_webhook_tap() {
  local program=${1/#\~\//$HOME/} flag='' answer choice
  # The flag is part of the word if = was taken out of COMP_WORDBREAKS.
  [[ ${2-} != -*=* ]] || flag=${2%%=*}=
  answer=$(printf '%s\0%s' "${COMP_LINE:0:COMP_POINT}" "${COMP_LINE:COMP_POINT}" | "$program" __complete 2>/dev/null)
  COMPREPLY=()
  while IFS=$'\t' read -r choice _; do
    case $choice in
      :4) compopt +o default 2>/dev/null || true ;; # Not a file. Bash 3 has no compopt.
      :* | '') ;;
      *) COMPREPLY+=("$flag$choice") ;;
    esac
  done <<<"$answer"
}
complete -o default -F _webhook_tap webhook-tap
