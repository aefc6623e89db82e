// The sandbox container of every pod in scripts/check-helm: holds the pod's namespaces open.
#include <unistd.h>

int main(void) {
  for (;;) pause();
}
