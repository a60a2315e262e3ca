/* A token goes once around the ranks, and each adds its node to it. Rank 0 prints the token.
 *
 * With the argument "abort" the last rank aborts instead, with "kill" it is killed, and with "exit" it just exits.
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKEN_SIZE = 512, ABORT_STATUS = 7 };

static void leave_early(const char *how) {
    if (!strcmp(how, "abort"))
        MPI_Abort(MPI_COMM_WORLD, ABORT_STATUS);
    if (!strcmp(how, "kill"))
        raise(SIGKILL);
    exit(0);
}

int main(int argc, char **argv) {
    int rank, size;
    char token[TOKEN_SIZE] = "";

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1)
        leave_early(argv[1]);

    if (rank > 0)
        MPI_Recv(token, TOKEN_SIZE, MPI_CHAR, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    snprintf(token + strlen(token), TOKEN_SIZE - strlen(token), " %s", getenv("SLURMD_NODENAME"));
    MPI_Sendrecv_replace(token, TOKEN_SIZE, MPI_CHAR, (rank + 1) % size, 0, rank == 0 ? size - 1 : MPI_PROC_NULL, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 0)
        printf("%d ranks:%s\n", size, token);
    return MPI_Finalize();
}
