#!/bin/sh
# Copies the join token from the controller's volume into the Secret that workers mount.
set -eu
account=/var/run/secrets/kubernetes.io/serviceaccount
case $KUBERNETES_SERVICE_HOST in
*:*) server="[$KUBERNETES_SERVICE_HOST]:$KUBERNETES_SERVICE_PORT" ;;
*) server="$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" ;;
esac

# Both tokens go through curl's input, since every process can read another's arguments.
publish() {
  curl -fsS --max-time 20 --noproxy '*' --cacert $account/ca.crt -o /dev/null -X PATCH -K - \
    -H 'Content-Type: application/merge-patch+json' \
    "https://$server/api/v1/namespaces/$(cat $account/namespace)/secrets/$SECRET" <<END
header = "Authorization: Bearer $(cat $account/token)"
data = "{\\"data\\": {\\"join.token\\": \\"$(base64 -w0 /var/lib/fleetcap/join.token)\\"}}"
END
}

# A rollback or a GitOps sync may empty the Secret, and no worker pod can start until it is refilled.
# A patch that changes nothing causes no write to etcd.
while :; do
  if [ -s /var/lib/fleetcap/join.token ] && publish; then sleep 15; else sleep 2; fi
done
