#compdef webhook-tap
# Completion for webhook-tap. In ~/.zshrc, after compinit: eval "$(webhook-tap completions zsh)"
_webhook-tap() {
  local program=${${(Q)words[1]}/#\~\//$HOME/}
  local before="${(j: :)words[1,CURRENT-1]} $PREFIX" after=" ${(j: :)words[CURRENT+1,-1]}"
  local -a answer=("${(@f)$(printf '%s\0%s' "$before" "$after" | "$program" __complete 2>/dev/null)}")
  compset -P 1 '-*='
  if [[ $answer[-1] == :0 ]]; then
    _files
  else
    local -a choices=("${(@)answer[1,-2]/$'\t'/:}")
    _describe webhook-tap choices
  fi
}

if [[ $funcstack[1] == _webhook-tap ]]; then
  _webhook-tap "$@"
else
  compdef _webhook-tap webhook-tap
fi
