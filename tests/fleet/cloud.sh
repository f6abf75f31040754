#!/bin/bash
# Machines that exist until they are stopped, which kills them. A file in cloud/ named after a
# template, `list` or `stop` holds a line of shell that runs first; one named TEMPLATE.after, last.
action=$1 name=${2-} template=${3-list}
[ "$action" = list ] || echo "$action $name" >>cloud/calls
mishap() { [ ! -e "cloud/$1" ] || eval "$(cat "cloud/$1")"; }

case $action in
start)
    mishap "$template"
    setsid "$PYTHON" -m coordinator runner "${@:4}" >"state/cloud/logs/$name.log" 2>&1 &
    echo $! >"cloud/machines/$name"
    mishap "$template.after"
    ;;
list) mishap list && ls cloud/machines ;;
stop)
    mishap stop
    [ ! -s "cloud/machines/$name" ] || kill -KILL -- "-$(cat "cloud/machines/$name")"
    rm -f "cloud/machines/$name"
    ;;
esac
