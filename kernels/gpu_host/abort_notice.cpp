// AMD's runtime answers a memory fault with abort(), from a thread of its own. This lets Python speak first.
#include <poll.h>
#include <signal.h>
#include <unistd.h>

namespace {

constexpr int kPatienceMilliseconds = 2000;  // the aborting thread may hold a lock that Python needs

int notice_socket;
struct sigaction earlier_action;

void on_abort(int) {
  pollfd answer{notice_socket, POLLIN, 0};
  if (write(notice_socket, "!", 1) == 1) poll(&answer, 1, kPatienceMilliseconds);
  sigaction(SIGABRT, &earlier_action, nullptr);
  raise(SIGABRT);
}

}  // namespace

// From now on an abort sends a byte through the socket, and goes on once a byte has come back. Call it once.
extern "C" __attribute__((visibility("default"))) void ls_give_notice_of_aborts(int socket) {
  notice_socket = socket;
  struct sigaction action = {};
  action.sa_handler = on_abort;
  sigaction(SIGABRT, &action, &earlier_action);
}
