# The board's side of shell.py. It needs only a POSIX shell and what a small BusyBox has.
# $token marks each line of either side that is no data. $patience is in seconds.
trap '' HUP PIPE # The end of the input says the same, and leads to `clean`.
ulimit -c 0      # A core dump would hold a sample.
folder=

# One line is one write, even in bash, so two processes cannot mix their words.
say() { printf '@%s %s\n' "$token" "$*" >&3; }

clean() {
    [ -n "$folder" ] || return 0
    cd /
    kill -9 "$(cat "$folder/pid")"
    rm -rf "$folder" || rm -rf "$folder" # BusyBox gives up if the ending job removes a file first.
    [ -e "$folder" ] || say removed
} 2>/dev/null

# Runs each line. Anything but a command, such as the rest of a file that could not be written, ends the session.
obey() {
    while read -r word command && [ "$word" = "$token" ]; do
        [ -z "$folder" ] || true 2>/dev/null >"$folder/alive"
        eval "$command"
    done
    clean
    exit
}

# After a pulled cable, the input does not end for hours.
watch() {
    silent=0
    while [ -d "$folder" ] && [ "$silent" -lt "$patience" ]; do
        sleep 1
        silent=$((silent + 1))
        if [ -e "$folder/alive" ]; then rm -f "$folder/alive"; silent=0; fi
    done
    clean
}

# Makes the working folder, if programs can run there.
settle() {
    mkdir -m 700 "$1" || return 1
    folder=$1
    if cd "$folder" && echo : >trial && chmod +x trial && ./trial; then
        watch </dev/null >/dev/null 2>&1 3>&1 &
        return 0
    fi
    cd / && rm -rf "$folder"
    folder=
    return 1
}

# Starts a program, whose input is what the next commands print, up to a `return`. Its own messages come at its end.
# On a terminal bash reads ahead, so no command may be on its way while the input passes to another process.
job() {
    say done 0
    obey | {
        {
            TMPDIR=$folder sh -c 'echo $$ >pid && exec "$@"' sh "$@"
            status=$?
            rm -f pid
            say ending "$status"
        } 2>&1 | tail -c 3000
        say ended
    }
    say returned
}

# Android's shell would not pass on a descriptor that `exec` has opened.
{
    say done 0
    obey
} 3>&1 2>&1
