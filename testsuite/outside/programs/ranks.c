/* Rank 0 prints the node of every rank. With an argument, the last rank aborts instead, with that status. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_RANKS = 16, NAME_SIZE = 32 };

int main(int argc, char **argv) {
    int rank, size;
    char node[NAME_SIZE] = "", nodes[MAX_RANKS][NAME_SIZE];

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1)
        MPI_Abort(MPI_COMM_WORLD, atoi(argv[1]));

    snprintf(node, sizeof node, "%s", getenv("SLURMD_NODENAME"));
    MPI_Allgather(node, NAME_SIZE, MPI_CHAR, nodes, NAME_SIZE, MPI_CHAR, MPI_COMM_WORLD);
    if (rank == 0)
        for (int each = 0; each < size; each++)
            puts(nodes[each]);
    return MPI_Finalize();
}
