"""Completion scripts. They hold the whole command line, so a Tab starts no Python."""

import re
import shlex
from collections.abc import Iterator

from moorage.cli.manual.outline import Command, Parameter, first_sentence

_BASH = """\
# Completion for moorage, made by `moorage completion bash`.
_moorage() {
    local current=${COMP_WORDS[COMP_CWORD]} command=moorage option= position=0 i word offer
    for ((i = 1; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if [[ $option ]]; then
            # Readline makes three words of --option=value.
            [[ $word == = ]] || option=
            continue
        fi
        case "$command $word" in
            %(commands)s) command+=" $word" ;;
            %(valued)s) option=$word ;;
            *" --") compopt -o default 2>/dev/null; COMPREPLY=(); return ;;
            *) [[ $word == -* ]] || ((++position)) ;;
        esac
    done
    [[ $option && $current == = ]] && current=
    [[ ! $option && $current == -* ]] && option=-
    case "$command:${option:-$position}" in
%(offers)s
        *) COMPREPLY=(); return ;;
    esac
    if [[ ${offer[0]} != -W ]]; then
        compopt -o filenames 2>/dev/null
        current=${current//\\\\/}
    fi
    mapfile -t COMPREPLY < <(compgen "${offer[@]}" -- "$current")
}
complete -F _moorage moorage
"""

_ZSH_ENDING = """\
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _moorage "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _moorage moorage
fi
"""

_FISH_HEAD = """\
# Completion for moorage, made by `moorage completion fish`.
function __moorage_at --argument-names wanted position
    set -l command moorage
    set -l seen 0
    set -l skip no
    for word in (commandline -opc)[2..-1]
        if test $skip = yes
            set skip no
        else if contains -- "$command $word" %(commands)s
            set command "$command $word"
        else if contains -- "$command $word" %(valued)s
            set skip yes
        else if not string match -q -- '-*' $word
            set seen (math $seen + 1)
        end
    end
    test "$command" = "$wanted"; and begin
        test -z "$position"; or test $skip = no -a $seen = "$position"
    end
end
complete -c moorage -e
complete -c moorage -f
"""


def bash(root: Command) -> str:
    offers = []
    for command in root.walk():
        flags = " ".join(flag for option in command.options for flag in option.flags)
        cases = {"-": f"-W '{flags}'"}
        if command.children:
            cases["0"] = f"-W '{' '.join(child.words[-1] for child in command.children)}'"
        cases |= {str(at): _bash_offer(each) for at, each in enumerate(command.arguments)}
        cases |= {flag: _bash_offer(each) for each in command.options for flag in each.flags}
        offers += [f"        '{command.name}:{at}') offer=({o}) ;;" for at, o in cases.items() if o]
    return _BASH % {**_phrases(root, " | "), "offers": "\n".join(offers)}


def _phrases(root: Command, between: str) -> dict[str, str]:
    """What tells a subcommand, and an option that takes the next word, from an argument."""
    commands = [command.name for command in root.walk() if command is not root]
    valued = [
        f"{command.name} {flag}"
        for command in root.walk()
        for option in command.options
        for flag in option.flags
        if option.value
    ]
    return {
        "commands": between.join(map(shlex.quote, commands)),
        "valued": between.join(map(shlex.quote, valued)),
    }


def _bash_offer(parameter: Parameter) -> str:
    if parameter.choices:
        return f"-W '{' '.join(parameter.choices)}'"
    return {"files": "-f", "folders": "-d", "nothing": ""}[parameter.completes]


def zsh(root: Command) -> str:
    functions = ("\n".join(_zsh_function(command)) for command in root.walk())
    head = "#compdef moorage\n# Made by `moorage completion zsh`."
    return "\n\n".join([head, *functions, _ZSH_ENDING])


def _zsh_function(command: Command) -> Iterator[str]:
    name = "_" + "_".join(command.words)
    specs = [_zsh_option(flag, option) for option in command.options for flag in option.flags]
    for each in command.arguments:
        specs.append(("*" if each.repeats else "" if each.required else ":") + _zsh_value(each))
    yield f"{name}() {{"
    if not command.children:
        yield " \\\n        ".join(["    _arguments -S", *map(shlex.quote, specs)])
    else:
        yield "    local context state state_descr line commands=("
        for child in command.children:
            yield "        " + shlex.quote(f"{child.words[-1]}:{first_sentence(child.help)}")
        yield "    )"
        yield "    typeset -A opt_args"
        yield f"    _arguments {shlex.join(specs)} ':command:->command' '*::argument:->argument'"
        yield "    case $state in"
        yield "        command) _describe command commands ;;"
        yield f"        argument) (( $+functions[{name}_$line[1]] )) && {name}_$line[1] ;;"
        yield "    esac"
    yield "}"


def _zsh_option(flag: str, option: Parameter) -> str:
    meaning = re.sub(r"([\[\]:\\])", r"\\\1", first_sentence(option.help))
    if option.value is None:
        return f"{flag}[{meaning}]"
    return f"{'*' * option.repeats}{flag}=[{meaning}]{_zsh_value(option)}"


def _zsh_value(parameter: Parameter) -> str:
    action = {"files": "_files", "folders": "_files -/", "nothing": " "}[parameter.completes]
    if parameter.choices:
        action = f"({' '.join(parameter.choices)})"
    return ":{}:{}".format(str(parameter.value).replace(":", "\\:"), action)


def fish(root: Command) -> str:
    lines = []
    for command in root.walk():
        at = f"complete -c moorage -n \"__moorage_at '{command.name}'"
        for child in command.children:
            lines.append(f'{at} 0" -a {child.words[-1]} -d {_fish_text(child.help)}')
        for position, argument in enumerate(command.arguments):
            if offer := _fish_offer(argument):
                lines.append(f'{at} {position}"{offer}')
        for option in command.options:
            flags = " ".join(
                f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}"
                for flag in option.flags
            )
            takes = "" if not option.value else " -r" if option.completes == "files" else " -x"
            lines.append(f'{at}" {flags}{takes}{_fish_offer(option)} -d {_fish_text(option.help)}')
    return _FISH_HEAD % _phrases(root, " ") + "\n".join(lines) + "\n"


def _fish_offer(parameter: Parameter) -> str:
    if parameter.choices:
        return f" -a '{' '.join(parameter.choices)}'"
    folders = " -a '(__fish_complete_directories)'"
    return {"files": " -F", "folders": folders, "nothing": ""}[parameter.completes]


def _fish_text(text: str) -> str:
    return "'" + re.sub(r"(['\\])", r"\\\1", first_sentence(text)) + "'"
